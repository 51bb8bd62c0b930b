// The command line and the exit statuses. docs/commands.md describes both.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <functional>
#include <iostream>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <CLI/CLI.hpp>
#include <unistd.h>

#include "apps/ftune/examples.hpp"
#include "apps/ftune/unknown_command.hpp"
#include "recipe/load.hpp"
#include "recipe/scalars.hpp"
#include "recipe/types.hpp"
#include "report/html.hpp"
#include "stages/commands.hpp"
#include "support/error.hpp"
#include "support/launcher.hpp"
#include "support/log.hpp"
#include "support/process.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

enum Status : std::uint8_t {
  kDone = 0,
  kFailed = 1,
  kBadInput = 2,
  kCheckMissed = 3,
  kSignalled = 128
};

// NeMo Automodel names the recipe with --config or -c, anywhere. It has to come before the
// overrides, or the value of one would be taken for the recipe.
void put_config_first(std::span<char*> words) {
  constexpr std::size_t kAfterCommand = 2;
  for (std::size_t i = kAfterCommand; i < words.size(); ++i) {
    const std::string_view word = words[i];
    const bool value_follows = (word == "--config" || word == "-c") && i + 1 < words.size();
    if (!value_follows && !word.starts_with("--config=")) continue;
    std::rotate(&words[kAfterCommand], &words[i], &words[i] + (value_follows ? 2 : 1));
    return;
  }
}

// CLI11's own ranges let NaN through, and print an open end as the extreme of a double.
CLI::Validator number(recipe::Range range) {
  const auto check = [range](const std::string& text) {
    const std::optional<double> value = recipe::parse_real(text);
    if (value && range.holds(*value)) return std::string();
    return fmt::format("it is {}; expected a number {}", recipe::quote(text), range.words);
  };
  return {check, std::string(range.words)};
}

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", FTUNE_VERSION);
    app_.require_subcommand(1);
    add_init();
    add_training();
    add_looking();
    add_results();
    add_generate();
    add_report();
    add_examples();
  }

  Ending run(int argc, char** argv) {
    const std::span<char*> words(argv, static_cast<std::size_t>(argc));
    if (words.size() > 1) check_command(words[1]);
    put_config_first(words);
    try {
      app_.parse(argc, argv);
    } catch (const CLI::Success& asked) {
      app_.exit(asked);
    } catch (const CLI::ParseError& error) {
      throw InputError("{}. See ftune --help", error.what());
    }
    return ending_;
  }

 private:
  void check_command(const std::string& word) {
    std::vector<std::string> commands;
    for (const CLI::App* command : app_.get_subcommands({}))
      commands.push_back(command->get_name());
    if (!word.starts_with('-') && std::ranges::count(commands, word) == 0)
      refuse_command(word, commands);
  }

  CLI::App* add_with_overrides(const std::string& name, const std::string& summary) {
    return app_.add_subcommand(name, summary)
        ->allow_extras()
        ->footer(
            "Any key of the recipe can be overridden at the end, as in --optimizer.lr 2e-4.\n"
            "`ftune keys` lists them.\n\n");
  }

  CLI::App* add_on_recipe(const std::string& name, const std::string& summary,
                          const std::function<void(const Recipe&)>& run,
                          const std::string& objective = "") {
    CLI::App* command = add_with_overrides(name, summary);
    command->add_option("recipe,-c,--config", recipe_, "A YAML recipe")->required();
    return command->callback(
        [=, this] { run(load_recipe(recipe_, command->remaining(), objective)); });
  }

  CLI::App* add_on_checkpoint(const std::string& name, const std::string& summary,
                              const std::function<void(const Path&, Overrides)>& run) {
    CLI::App* command = add_with_overrides(name, summary);
    command->add_option("--ckpt", checkpoint_, "A checkpoint, or a run folder for its newest")
        ->required();
    return command->callback([=, this] { run(checkpoint_.value(), command->remaining()); });
  }

  CLI::Option* add_overwrite(CLI::App* command, const std::string& help) {
    return command->add_flag_callback(
        "--overwrite", [this] { run_.earlier = EarlierRun::overwrite; }, help);
  }

  CLI::Option* add_allow_changed_data(CLI::App* command) {
    return command->add_flag("--allow_changed_data", run_.allow_changed_data,
                             "Go on although the examples differ from the checkpoint's");
  }

  void add_trust_code(CLI::App* command) {
    command->add_flag("--trust_code", run_.trust_code,
                      "Run the reward programs that a checkpoint from elsewhere names");
  }

  void add_objective(const std::string& name, const std::string& summary) {
    CLI::App* command = add_on_recipe(
        name, summary, [this](const Recipe& recipe) { ending_ = train(recipe, run_); }, name);
    auto* go_on = command->add_flag_callback(
        "--resume", [this] { run_.earlier = EarlierRun::resume; },
        "Go on from output_dir's checkpoint, if it has one");
    add_overwrite(command, "Replace an earlier run in output_dir")->excludes(go_on);
    add_allow_changed_data(command)->needs(go_on);
    command->add_flag("--profile", run_.profile, "Log where the time of a warm step goes");
  }

  void add_training() {
    add_objective("sft", "Fine-tune a model on examples");
    add_objective("grpo", "Train a model on rewards for its own completions");
    add_objective("dpo", "Train a model to prefer chosen replies to rejected ones");
    add_objective("kto", "Train a model on replies that are labelled good or bad");
    add_objective("distill", "Train a model towards a teacher's distribution");
    CLI::App* command = add_on_checkpoint(
        "resume", "Go on from a checkpoint",
        [this](const Path& from, Overrides overrides) { ending_ = resume(from, overrides, run_); });
    add_overwrite(command, "Drop later checkpoints, or another run in output_dir");
    add_allow_changed_data(command);
    add_trust_code(command);
  }

  void add_looking() {
    add_on_recipe("plan", "Check a recipe and show its memory, without loading weights",
                  [this](const Recipe& recipe) { show_plan(recipe, json_); })
        ->add_flag("--json", json_, "As JSON");

    CLI::App* command =
        add_on_recipe("inspect", "Show examples as the model sees them, targets marked",
                      [this](const Recipe& recipe) { inspect(recipe, inspect_); });
    auto* json = command->add_flag("--json", inspect_.json, "Every example, as a line of JSON");
    command->add_flag("--validation", inspect_.validation, "The validation set instead");
    command->add_flag(
        "--trust_code", inspect_.trust_code,
        "Start the recipe's tools, for their schemas, even if they have never run here");
    command->add_option("--count", inspect_.count, "How many examples to show")
        ->check(CLI::Range(1, 1 << 30))
        ->capture_default_str()
        ->excludes(json);

    app_.add_subcommand("keys", "List the keys of a recipe")
        ->callback([this] { std::cout << (json_ ? recipe_json_schema() : recipe_help()); })
        ->add_flag("--json", json_, "As a JSON Schema, for editors");
  }

  void add_results() {
    CLI::App* command =
        add_on_recipe("eval", "Print the validation loss or reward, and task metrics",
                      [this](const Recipe& recipe) {
                        eval(recipe, eval_, app_.get_subcommand("eval")->remaining());
                      });
    command->add_option("--ckpt", eval_.trained,
                        "What a run trained, in place of the recipe's model");
    command->add_option("--to", eval_.to, "Write each row's reply and scores to this JSONL file");
    command->add_flag("--json", eval_.json, "As JSON");

    command =
        add_on_checkpoint("verify", "Check that a reload, an export and a resume equal the run",
                          [this](const Path& from, Overrides overrides) {
                            ending_ = verify(from, overrides, run_.trust_code, json_);
                          });
    command->add_flag("--json", json_, "As JSON");
    add_trust_code(command);

    command = add_on_checkpoint(
        "export", "Write a PEFT adapter, a Hugging Face model or a GGUF file",
        [this](const Path& from, Overrides overrides) { export_model(from, overrides, export_); });
    command->add_option("--to", export_.to, "A new folder, or a new file named *.gguf")->required();
    command->add_flag("--merge", export_.merge, "Add the adapter into the base weights");
    const auto& types = gguf::kFileTypeNames;
    const auto set_type = [&, this](const std::string& name) {
      export_.gguf_type =
          static_cast<gguf::FileType>(std::ranges::find(types, name) - types.begin());
    };
    command
        ->add_option_function<std::string>("--gguf", set_type,
                                           "The GGUF file's type; by default the run's precision")
        ->transform(
            CLI::IsMember(std::vector<std::string>(types.begin(), types.end()), CLI::ignore_case));
  }

  void add_generate() {
    CLI::App* command =
        app_.add_subcommand("generate", "Reply to a prompt or a file of them, or chat");
    command->callback([this] { generate(generate_); })->option_defaults()->always_capture_default();

    auto* model = command->add_option_group("Model")->require_option(1);
    model->add_option("--ckpt", generate_.trained, "A run folder or a checkpoint");
    model->add_option("--model", generate_.model, "A Hub id, a model folder or a PEFT folder");

    auto* prompt = command->add_option("--prompt", generate_.prompt, "Stream the reply to this");
    auto* input = command->add_option("--input", generate_.input, "Answer each row of this file")
                      ->excludes(prompt);
    command
        ->add_option("--image", generate_.images,
                     "A picture for the prompt or a chat's first message; repeat it for more")
        ->allow_extra_args(false)
        ->default_str("")
        ->excludes(input);
    command
        ->add_option("--column_names", generate_.column_names,
                     "For a table with no header, as in label,text")
        ->delimiter(',')
        ->allow_extra_args(false)
        ->default_str("")
        ->needs(input);
    // CLI11 would take an empty text for no text at all.
    const auto add_wording = [&](const char* name, std::optional<std::string>& text) {
      command->add_option_function<std::string>(
          name, [&text](const std::string& given) { text = given; },
          "In place of the result's; '' for none");
    };
    add_wording("--system_prompt", generate_.system_prompt);
    add_wording("--prompt_pattern", generate_.prompt_pattern);
    command
        ->add_option("--max_new_tokens", generate_.max_new_tokens,
                     "The longest reply; with tools, by default the run's longest episode")
        ->default_str("256")
        ->check(CLI::Range(1, 1 << 24));
    command->add_option("--temperature", generate_.temperature, "0 takes the likeliest token")
        ->check(number(recipe::non_negative));
    command->add_option("--top_k", generate_.top_k, "Sample from this many tokens; 0 for all")
        ->check(number(recipe::non_negative));
    command->add_option("--top_p", generate_.top_p, "From the fewest with this much probability")
        ->check(number(recipe::up_to_one));
    command->add_option("--min_p", generate_.min_p, "From those with this share of the highest")
        ->check(number(recipe::up_to_one));
    command->add_option("--stop", generate_.stop, "End a reply before any of these texts")
        ->check([](const std::string& text) { return text.empty() ? "it is empty" : ""; })
        ->default_str("");
    command->add_option("--seed", generate_.seed, "For sampling");
    command->add_flag("--tools", generate_.tools,
                      "Run the run's tools, unless it is --tools=false");
    command->add_flag("--trust_code", generate_.trust_code,
                      "Even those that never ran on this account");
    command
        ->add_option("--device", generate_.devices,
                     "auto, cpu, cuda or cuda:N; cuda:0,cuda:1 splits the layers")
        ->delimiter(',')
        ->allow_extra_args(false)
        ->default_str("auto");
    const auto set_precision = [this](const std::string& name) {
      if (name == "bf16") generate_.precision = Precision::bf16;
      if (name == "fp16") generate_.precision = Precision::fp16;
      if (name == "fp32") generate_.precision = Precision::fp32;
    };
    command->add_option_function<std::string>("--precision", set_precision, "As model.precision")
        ->check(CLI::IsMember({"auto", "bf16", "fp16", "fp32"}));
  }

  void add_init() {
    CLI::App* command =
        add_with_overrides("init", "Look at a model and data, and print a recipe to start from");
    command->add_option("--model", model_, "A Hub id or a folder; by default a small model");
    command->add_option("--data", data_, "A file, a folder, a glob or a Hub id");
    command->callback([=, this] { init(model_, data_, command->remaining()); });
  }

  void add_report() {
    CLI::App* command =
        app_.add_subcommand("report", "Write the HTML report of a run, or of several overlaid");
    command->add_option("runs", runs_, "Run folders")->required();
    command->add_option("--to", report_, "By default the run's report.html, or comparison.html");
    command->add_flag("--json", json_, "Print each run's scores, and write a page only with --to");
    command->callback([this] {
      const Path page = json_ && !report_ ? Path() : write_report(runs_, report_);
      std::cout << (json_ ? json_report(runs_) : printable(page.string()) + '\n');
    });
  }

  void add_examples() {
    app_.get_formatter()->enable_footer_formatting(false);
    for (CLI::App* command : app_.get_subcommands({}))
      command->footer(command->get_footer() + examples_of(command->get_name()));
    app_.footer(examples_of(""));
  }

  CLI::App app_{"Fine-tunes language models from a YAML recipe.", "ftune"};
  Path recipe_;
  std::optional<Path> checkpoint_;
  ExportRequest export_;
  std::optional<std::string> model_;
  std::optional<std::string> data_;
  std::vector<Path> runs_;
  std::optional<Path> report_;
  RunOptions run_;
  bool json_ = false;
  InspectRequest inspect_;
  EvalRequest eval_;
  GenerateRequest generate_;
  Ending ending_;
};

Status report(const std::exception& failure) {
  log::status("");
  if (std::cout.bad() && std::cout.exceptions() != std::ios::goodbit) {
    std::cout.exceptions(std::ios::goodbit);
    log::write(log::Level::error,
               "the result can't be written to standard output: its disk is full, or its reader "
               "has gone");
    return kFailed;
  }
  log::write(log::Level::error, explain(failure));
  return dynamic_cast<const InputError*>(&failure) != nullptr ? kBadInput : kFailed;
}

// The thread that watches the other ranks throws their failure, which nothing can catch.
[[noreturn]] void end_at_once() {
  try {
    if (std::current_exception()) std::rethrow_exception(std::current_exception());
  } catch (const std::exception& failure) {
    std::_Exit(report(failure));
  }
  std::abort();
}

// The installed launcher puts a LibTorch on the library path. The loader has read that by now, and
// a child, such as a Python with another PyTorch, must not.
void restore_library_path() {
  const char* users = std::getenv("FTUNE_USER_LIBRARY_PATH");
  if (users == nullptr) return;
  if (*users == '\0') {
    unsetenv("LD_LIBRARY_PATH");
  } else {
    setenv("LD_LIBRARY_PATH", users, /*replace=*/1);
  }
  unsetenv("FTUNE_USER_LIBRARY_PATH");
}

}  // namespace
}  // namespace ftune

int main(int argc, char** argv) {
  using namespace ftune;
  fill_closed_streams();
  restore_library_path();
  std::set_terminate(end_at_once);
  // A run outlives its terminal. Output that a file or a pipe loses is a failure.
  if (isatty(STDOUT_FILENO) == 0) std::cout.exceptions(std::ios::badbit);
  try {
    // Under a launcher, the other ranks would repeat all that rank 0 says.
    if (const auto launch = find_launch(); launch && launch->rank_info.rank > 0) log::quieten();
    const Ending ending = CommandLine().run(argc, argv);
    std::cout.flush();
    if (ending.signal) return kSignalled + *ending.signal;
    return ending.check_missed ? kCheckMissed : kDone;
  } catch (const std::exception& failure) {
    return report(failure);
  }
}
