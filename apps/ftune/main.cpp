// The command line and the exit statuses. docs/commands.md describes both.
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include <CLI/CLI.hpp>

#include "recipe/load.hpp"
#include "stages/commands.hpp"
#include "support/error.hpp"
#include "support/log.hpp"

namespace ftune {
namespace {

enum Status : std::uint8_t { kDone = 0, kFailed = 1, kBadInput = 2 };

// A command that takes a recipe and overrides of its keys, and then runs `run(recipe)`.
template <typename Run>
CLI::App* add_recipe_command(CLI::App& app, const std::string& name, const std::string& summary,
                             Run run) {
  CLI::App* command = app.add_subcommand(name, summary)->allow_extras();
  const auto file = std::make_shared<Path>();
  command->add_option("recipe", *file, "A YAML recipe")->required();
  command->footer(
      "Any key of the recipe can be overridden after it, as in --optimizer.lr 2e-4. "
      "`ftune keys` lists them.");
  return command->callback([=] { run(load_recipe(*file, command->remaining())); });
}

void add_sft(CLI::App& app) {
  const auto overwrite = std::make_shared<bool>();
  add_recipe_command(app, "sft", "Fine-tune a model on examples", [=](const Recipe& recipe) {
    sft(recipe, *overwrite ? EarlierRun::overwrite : EarlierRun::refuse);
  })->add_flag("--overwrite", *overwrite, "Replace an earlier run in output_dir");
}

void add_inspect(CLI::App& app) {
  const auto request = std::make_shared<InspectRequest>();
  CLI::App* command =
      add_recipe_command(app, "inspect", "Show examples as the model sees them, targets marked",
                         [=](const Recipe& recipe) { inspect(recipe, *request); });
  auto* json = command->add_flag("--json", request->json, "Every example, as a line of JSON");
  command->add_flag("--validation", request->validation, "The validation set instead");
  command->add_option("--count", request->count, "How many examples to show")
      ->check(CLI::PositiveNumber)
      ->capture_default_str()
      ->excludes(json);
}

void add_eval(CLI::App& app) {
  const auto trained = std::make_shared<std::optional<Path>>();
  const auto json = std::make_shared<bool>();
  CLI::App* command =
      add_recipe_command(app, "eval", "Print the validation loss",
                         [=](const Recipe& recipe) { eval(recipe, *trained, *json); });
  command->add_option("--ckpt", *trained, "What a run trained, in place of the recipe's model");
  command->add_flag("--json", *json, "As JSON");
}

void add_generate(CLI::App& app) {
  const auto request = std::make_shared<GenerateRequest>();
  CLI::App* command =
      app.add_subcommand("generate", "Reply to a prompt or a file of them, or chat");
  command->callback([=] { generate(*request); })->option_defaults()->always_capture_default();

  auto* model = command->add_option_group("Model")->require_option(1);
  model->add_option("--ckpt", request->trained, "A run folder, or its final/");
  model->add_option("--model", request->model, "A Hub id, a model folder or a PEFT folder");

  auto* prompt = command->add_option("--prompt", request->prompt, "Stream the reply to this");
  command->add_option("--input", request->input, "Answer each row of this JSONL file")
      ->excludes(prompt);
  command->add_option("--system_prompt", request->system_prompt, "In place of the run's");
  command->add_option("--max_new_tokens", request->max_new_tokens, "The longest reply")
      ->check(CLI::PositiveNumber);
  command->add_option("--temperature", request->temperature, "0 takes the likeliest token")
      ->check(CLI::NonNegativeNumber);
  command->add_option("--seed", request->seed, "For sampling");
  command->add_option("--device", request->device, "auto, cpu, cuda or cuda:N");
  command
      ->add_option_function<std::string>(
          "--precision",
          [=](const std::string& name) {
            if (name != "auto")
              request->precision = name == "bf16" ? Precision::bf16 : Precision::fp32;
          },
          "auto: bf16 on a GPU, fp32 on the CPU")
      ->check(CLI::IsMember({"auto", "bf16", "fp32"}));
}

Status run(int argc, char** argv) {
  CLI::App app("Fine-tunes language models from a YAML recipe.", "ftune");
  app.set_version_flag("--version", FTUNE_WITH_CUDA ? "ftune " FTUNE_VERSION " (CPU and CUDA)"
                                                    : "ftune " FTUNE_VERSION " (CPU only)");
  app.require_subcommand(1);
  add_sft(app);
  add_inspect(app);
  add_eval(app);
  add_generate(app);
  app.add_subcommand("keys", "List the keys of a recipe")->callback([] {
    std::cout << recipe_help();
  });
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& asked) {
    app.exit(asked);
  } catch (const CLI::ParseError& error) {
    throw InputError("{}. See ftune --help", error.what());
  }
  return kDone;
}

}  // namespace
}  // namespace ftune

int main(int argc, char** argv) {
  using namespace ftune;
  try {
    return run(argc, argv);
  } catch (const std::exception& failure) {
    log::status("");
    log::write(log::Level::error, explain(failure));
    return dynamic_cast<const InputError*>(&failure) != nullptr ? kBadInput : kFailed;
  }
}
