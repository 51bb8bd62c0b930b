#include "apps/ftune/unknown_command.hpp"

#include <array>
#include <string_view>

#include <fmt/ranges.h>

#include "recipe/scalars.hpp"
#include "support/error.hpp"
#include "support/shell.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

// A job that other programs have a command for.
struct Task {
  std::string_view commands;  // Each between spaces.
  std::string_view way;
};

constexpr auto kTasks = std::to_array<Task>({
    {" train finetune fine-tune tune fit run lora qlora ", "To fine-tune: ftune sft RECIPE"},
    {" rl ppo rloo ", "To train on rewards: ftune grpo RECIPE"},
    {" orpo simpo ", "It is a dpo.loss_type: ftune dpo RECIPE --dpo.loss_type NAME"},
    {" evaluate test validate ", "To score a result: ftune eval RECIPE --ckpt RUN"},
    {" preprocess tokenize ", "Training tokenizes by itself. To look: ftune inspect RECIPE"},
    {" chat infer inference predict ", "To chat with a result: ftune generate --ckpt RUN"},
    {" merge merge-lora ", "To merge an adapter: ftune export --ckpt RUN --to FOLDER --merge"},
    {" convert quantize gguf ",
     "For a GGUF file: ftune export --ckpt RUN --to model.gguf --gguf q8_0"},
    {" upload push publish ", "Hugging Face's client uploads a result: hf upload REPO RUN/final"},
    {" serve server api deploy ",
     "vLLM serves a result: ftune export --ckpt RUN --to merged --merge, then vllm serve merged"},
    {" download pull fetch ", "A run downloads what it needs. To do so ahead: hf download REPO"},
    {" login auth ", "ftune reads HF_TOKEN, or the token that `hf auth login` saves"},
    {" help ", "For help: ftune --help, or ftune COMMAND --help"},
    {" version ", "For the version: ftune --version"},
});

std::string advice(const std::string& word, std::span<const std::string> commands) {
  const std::string lowered = lower_case(word);
  if (lowered.ends_with(".yaml") || lowered.ends_with(".yml"))
    return fmt::format(" A recipe comes after the command: ftune sft {}", shell_word(word));
  for (const Task& task : kTasks) {
    if (task.commands.find(fmt::format(" {} ", lowered)) != std::string_view::npos)
      return fmt::format(" {}", task.way);
  }
  if (std::string near = did_you_mean(lowered, commands); !near.empty()) return near;
  return fmt::format(" Expected one of {}", fmt::join(commands, ", "));
}

}  // namespace

void refuse_command(const std::string& word, std::span<const std::string> commands) {
  throw InputError("unknown command {}.{}", recipe::quote(word), advice(word, commands));
}

}  // namespace ftune
