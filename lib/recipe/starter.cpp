#include "recipe/starter.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include <fmt/format.h>

#include "recipe/describe.hpp"
#include "recipe/load.hpp"
#include "recipe/objectives/declaration.hpp"
#include "recipe/overrides.hpp"
#include "recipe/schema.hpp"
#include "recipe/variables.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

using recipe::Key;
using recipe::Section;

// An override that starts with the first leaves no room for a choice that starts with the second.
constexpr auto kSettledBy = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"model.adapter", "lora"},
    {"dataset.sources", "dataset.path"},
    {"validation_dataset", "validation_dataset"},
    {"step_scheduler.max_steps", "step_scheduler.num_epochs"},
    {"step_scheduler.gradient_accumulation_steps", "step_scheduler.global_batch_size"},
    {"step_scheduler.global_batch_tokens", "step_scheduler.global_batch_size"},
    {"lr_scheduler.warmup", "lr_scheduler.warmup"},
    {"grpo", "step_scheduler.global_batch_size"},
    {"grpo", "model.max_seq_length"},
});

std::int64_t divide_up(std::int64_t count, std::int64_t size) { return (count + size - 1) / size; }

// The largest of 1, 2, 5, 10, 20, 50... that is at most `most`.
std::int64_t round_number(std::int64_t most) {
  std::int64_t unit = 1;
  while (10 * unit <= most) unit *= 10;
  if (5 * unit <= most) return 5 * unit;
  return 2 * unit <= most ? 2 * unit : unit;
}

void suit_length(Starter& starter, const std::vector<std::int64_t>& sorted, std::int64_t limit) {
  constexpr std::int64_t kStep = 256;
  const auto room_for = [&](std::int64_t length) { return divide_up(length, kStep) * kStep; };
  // The longest example decides the memory, so a few very long ones are cut.
  const std::int64_t nearly_all = sorted[divide_up(99 * std::ssize(sorted), 100) - 1];
  const std::int64_t length =
      std::min({limit, room_for(sorted.back()),
                std::max(ModelRecipe().max_seq_length, room_for(nearly_all))});
  const std::int64_t cut =
      sorted.end() - std::ranges::lower_bound(sorted, std::min(length + 1, limit));
  starter.choose(
      "model.max_seq_length", std::to_string(length),
      fmt::format("In tokens. The median example has {}, and {}.",
                  human_count(sorted[sorted.size() / 2]),
                  cut == 0 ? "the longest " + human_count(sorted.back())
                           : fmt::format("{} of {} reach this length, where they are cut",
                                         human_count(cut), human_count(std::ssize(sorted)))));
}

void suit_validation(Starter& starter, std::int64_t examples, std::string_view noun) {
  constexpr std::int64_t kFewest = 30;
  constexpr std::int64_t kMostHeldOut = 1000;
  if (examples < kFewest) return;
  const std::int64_t one_in =
      examples < 500 ? 10 : round_number(std::max<std::int64_t>(20, 2 * examples / kMostHeldOut));
  starter.choose("validation_dataset.fraction", fmt::format("{}", 1 / static_cast<double>(one_in)),
                 fmt::format("About {} {}s are held out, to show overfitting. For a file of "
                             "your own, give path instead.",
                             human_count(divide_up(examples, one_in)), noun));
}

void suit_schedule(Starter& starter, std::int64_t examples, const ObjectiveDeclaration& objective) {
  constexpr std::int64_t kStepsInAnEpoch = 20;  // At least, if there are that many examples.
  const std::uint64_t batch = std::bit_floor<std::uint64_t>(
      std::clamp<std::int64_t>(examples / kStepsInAnEpoch, objective.swaps_replies ? 4 : 1,
                               StepSchedulerRecipe().global_batch_size));
  starter.choose("step_scheduler.global_batch_size", std::to_string(batch),
                 fmt::format("The {}s in one update. They need not fit in memory at once.",
                             objective.batch_noun));
  const bool few = examples < 5000;
  starter.choose("step_scheduler.num_epochs", few ? "3" : "1",
                 few ? "A small set takes several passes. Lower this if the validation loss rises."
                     : "One pass is usually enough for a set of this size.");

  const Recipe recipe = starter.recipe();
  const StepSchedulerRecipe& steps = recipe.step_scheduler;
  const std::int64_t completions = objective.rollouts.value_or(RolloutNeeds()).group_size;
  const std::int64_t total = steps.max_steps.value_or(
      steps.num_epochs * divide_up(examples * completions, steps.global_batch_size));
  const std::string every =
      std::to_string(std::clamp<std::int64_t>(round_number(total / 5), 1, 500));
  if (recipe.validation_dataset) starter.choose("step_scheduler.val_every_steps", every);
  starter.choose("step_scheduler.ckpt_every_steps", every);
}

}  // namespace

Starter::Starter(std::string model, std::optional<std::string> data,
                 std::span<const std::string> overrides)
    : model_(std::move(model)),
      data_(std::move(data)),
      overrides_(overrides.begin(), overrides.end()) {
  choose("model.name", recipe::escape_variables(model_), "A Hub id or a folder.");
  choose("dataset.path", recipe::write_list({data_.value_or(".")}),
         data_ ? "Looked for from the working directory, then beside this file."
               : "Put yours here: a file, a folder, a glob or a Hub id. Rows may be chats, "
                 "prompts with completions, or plain text.");
  choose("optimizer.lr", "auto", "The peak learning rate, and the first thing to tune.");
  choose("lr_scheduler.warmup_ratio", "0.05", "The share of the run over which the rate rises.");
  choose("logging.report_to", "[]", "Add tensorboard or wandb. report.html is always written.");
}

bool Starter::is_left_open(std::string_view key) const {
  return std::ranges::none_of(recipe::read_overrides(overrides_), [&](const auto& word) {
    return key == word.name || key.starts_with(word.name + '.') ||
           std::ranges::any_of(kSettledBy, [&](const auto& pair) {
             return word.name.starts_with(pair.first) && key.starts_with(pair.second);
           });
  });
}

void Starter::choose(const std::string& key, std::string value, std::string reason) {
  if (!is_left_open(key)) return;
  std::erase_if(choices_, [&](const Choice& choice) { return choice.key == key; });
  choices_.push_back({key, std::move(value), std::move(reason)});
}

void Starter::choose_prompt_length(std::int64_t length, std::string reason) {
  const std::string whole = "model.max_seq_length";
  const Recipe now = recipe();
  const ObjectiveDeclaration objective = objective_of(now);
  const std::string key = fmt::format("{}.max_prompt_length", objective.name);
  if (!is_left_open(key)) return;
  const std::int64_t completion = objective.rollouts.value().max_completion_length;
  if (std::ranges::any_of(recipe::read_overrides(overrides_),
                          [&](const auto& word) { return word.name == whole; })) {
    length = std::min(length, now.model.max_seq_length - completion);
  } else {
    std::erase_if(choices_, [&](const Choice& choice) { return choice.key == whole; });
    choices_.push_back({whole, std::to_string(length + completion)});
  }
  choose(key, std::to_string(length), std::move(reason));
}

const Starter::Choice* Starter::find(std::string_view key) const {
  const auto found = std::ranges::find(choices_, key, &Choice::key);
  return found == choices_.end() ? nullptr : &*found;
}

void Starter::choose_lora() {
  choose("lora.rank", std::to_string(LoraRecipe().rank),
         "A higher rank can learn more. Leave the whole section out to train all weights, at a "
         "tenth of the rate.");
  choose("lora.alpha", "auto", "Updates are scaled by alpha / rank, so change it with the rank.");
}

void Starter::suit(std::vector<std::int64_t> lengths, std::int64_t limit) {
  std::ranges::sort(lengths);
  suit_length(*this, lengths, limit);
  const ObjectiveDeclaration objective = objective_of(recipe());
  const std::int64_t rows = std::ssize(lengths) / objective.examples_per_row;
  suit_validation(*this, rows, objective.row_noun);
  suit_schedule(*this, rows, objective);
}

Recipe Starter::recipe() const {
  std::vector<std::string> words;
  words.reserve(choices_.size() + overrides_.size());
  for (const Choice& choice : choices_) words.push_back("--" + choice.key + '=' + choice.value);
  words.insert(words.end(), overrides_.begin(), overrides_.end());
  return load_recipe({}, words);
}

std::string Starter::text(std::string_view remark) const {
  Recipe shown = recipe();
  if (find("model.name") != nullptr) shown.model.name = model_;
  if (find("dataset.path") != nullptr) shown.dataset.path = {data_.value_or("train.jsonl")};

  std::string yaml = fmt::format(
      "# ftune inspect recipe.yaml   shows examples as the model sees them\n"
      "# ftune plan recipe.yaml      shows the memory that the run takes\n"
      "# {:28}trains\n#\n",
      fmt::format("ftune {} recipe.yaml", objective_of(shown).name));
  yaml += recipe::wrap(printable(remark) + " `ftune keys` lists all other keys.", "# ");
  for (const Section& section : recipe::schema()) {
    if (section.is_on != nullptr && !section.is_on(shown)) continue;
    Recipe usual{.output_dir = "runs/"};
    if (section.name == "validation_dataset") usual.dataset = shown.dataset;
    if (section.switch_on != nullptr) section.switch_on(usual);

    const std::string margin = section.name.empty() ? "" : "  ";
    std::string lines;
    for (const Key& key : section.keys) {
      const Choice* choice = find(section.dotted(key.name));
      // Written anew, each map of a list would spell out its defaults.
      const bool lists_maps = choice != nullptr && choice->value.starts_with("[{");
      const std::string value = lists_maps ? choice->value : key.write(shown);
      if (choice == nullptr && !key.derives_unasked && value == key.write(usual)) continue;
      const std::string& comment =
          choice != nullptr && !choice->reason.empty() ? choice->reason : key.help;
      if (!comment.empty()) lines += recipe::wrap(comment, margin + "# ");
      lines += fmt::format("{}{}: {}\n", margin, key.name, value);
    }
    if (!lines.empty()) {
      yaml += section.name.empty() ? '\n' + lines : fmt::format("\n{}:\n{}", section.name, lines);
    } else if (section.is_on != nullptr) {
      yaml += fmt::format("\n{}: {{}}\n", section.name);
    }
  }
  return yaml;
}

}  // namespace ftune
