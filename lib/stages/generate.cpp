#include <algorithm>
#include <ctime>
#include <iostream>
#include <vector>

#include <unistd.h>

#include "data/prompt.hpp"
#include "engine/sampler.hpp"
#include "stages/commands.hpp"
#include "stages/model_source.hpp"
#include "stages/run_folder.hpp"
#include "support/error.hpp"
#include "support/json.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"
#include "tensor/device.hpp"

namespace ftune {
namespace {

class Speaker {
 public:
  Speaker(Model model, const ModelSource& source, const Tokenizer& tokenizer,
          const GenerateRequest& request)
      : model_(std::move(model)),
        tokenizer_(&tokenizer),
        sampling_{request.max_new_tokens, request.temperature, source.stop_ids},
        key_(RandomKey(request.seed).with("sampling")) {
    if (const auto eos = tokenizer.eos()) sampling_.stop_ids.push_back(*eos);
  }

  struct Reply {
    std::string text;
    bool finished = false;
  };

  // With `aloud`, the reply also goes to standard output as it is made.
  Reply reply(std::span<const std::int32_t> prompt, bool aloud) {
    if (const std::int32_t id = std::ranges::max(prompt); id >= model_.description.vocabulary) {
      throw InputError(
          "the prompt has the token {}, which the model's vocabulary of {} lacks. Check "
          "that the tokenizer is this model's",
          tokenizer_->piece(id), model_.description.vocabulary);
    }
    Reply reply;
    const auto add = [&](const std::string& text) {
      reply.text += text;
      if (aloud) std::cout << printable(text) << std::flush;
    };
    StreamDecoder decoder(*tokenizer_, /*skip_special=*/true);
    reply.finished = sample_reply(model_, prompt, sampling_, key_.with(replies_++),
                                  [&](std::int32_t id) { add(decoder.push(id)); });
    add(decoder.flush());
    if (aloud) std::cout << '\n' << std::flush;
    if (aloud && !reply.finished)
      log::info("(cut off at --max_new_tokens {})", sampling_.max_new_tokens);
    return reply;
  }

 private:
  Model model_;
  const Tokenizer* tokenizer_;
  Sampling sampling_;
  RandomKey key_;
  std::int64_t replies_ = 0;
};

void answer_rows(Speaker& speaker, const std::vector<PromptRow>& rows) {
  for (const PromptRow& row : rows) {
    const Speaker::Reply reply = speaker.reply(row.ids, /*aloud=*/false);
    Json line = Json::parse(row.json);
    line["reply"] = reply.text;
    line["finish_reason"] = reply.finished ? "stop" : "length";
    std::cout << line.dump(-1, ' ', /*ensure_ascii=*/isatty(STDOUT_FILENO) == 1) << '\n'
              << std::flush;
  }
}

void chat(Speaker& speaker, const Prompter& prompter) {
  const bool typed = isatty(STDIN_FILENO) == 1;
  if (typed) log::info("Type a message; Ctrl-D ends the chat");
  std::vector<Turn> turns;
  for (std::string line; std::cerr << (typed ? "> " : ""), std::getline(std::cin, line);) {
    if (line.empty()) continue;
    turns.push_back({"user", line});
    const auto prompt = prompter.has_template() ? prompter.encode(turns) : prompter.encode(line);
    turns.push_back({"assistant", speaker.reply(prompt, /*aloud=*/true).text});
  }
}

}  // namespace

void generate(const GenerateRequest& request) {
  const std::optional<Trained> trained =
      request.trained ? std::optional(find_trained(*request.trained)) : std::nullopt;
  const Recipe run = trained ? trained->recipe() : Recipe();
  const ModelSource source =
      trained ? find_trained_model(trained->model, run.model) : find_model({.name = request.model});
  // Prompts are put as they were in training, whose template was exported with the model.
  DatasetRecipe wording = run.dataset;
  if (wording.chat_template != "none") wording.chat_template = "auto";
  if (request.system_prompt) wording.system_prompt = request.system_prompt;
  const Prompter prompter(source.text_folder, wording, std::time(nullptr));
  const auto rows = request.input ? prompter.read(*request.input) : std::vector<PromptRow>();

  const at::TensorOptions options = open_device(request.device, request.precision);
  Speaker speaker(load_model(source, options, Purpose::inference, run.seed), source,
                  prompter.tokenizer(), request);
  if (request.input) {
    answer_rows(speaker, rows);
  } else if (request.prompt) {
    speaker.reply(prompter.encode(*request.prompt), /*aloud=*/true);
  } else {
    chat(speaker, prompter);
  }
}

}  // namespace ftune
