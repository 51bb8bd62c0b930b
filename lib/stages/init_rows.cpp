#include "stages/init_rows.hpp"

#include <algorithm>
#include <ctime>
#include <span>
#include <string>
#include <vector>

#include <fmt/ranges.h>

#include "data/columns.hpp"
#include "data/prompt.hpp"
#include "data/survey.hpp"
#include "recipe/scalars.hpp"
#include "recipe/types.hpp"
#include "recipe/variables.hpp"
#include "support/error.hpp"
#include "support/log.hpp"

namespace ftune {
namespace {

std::string as_yaml(const std::string& text) {
  return recipe::quote(recipe::escape_variables(text));
}

// A long list would cost more tokens than the text itself.
std::string instruction_for(const Classification& task) {
  constexpr std::size_t kMostListed = 20;
  const std::span<const std::string> classes = task.classes;
  const std::string start = fmt::format("Classify the {}. Reply with its label alone",
                                        task.is_of_pictures ? "picture" : "text");
  if (classes.size() > kMostListed) return start + '.';
  return fmt::format("{}: {} or {}.", start, fmt::join(classes.first(classes.size() - 1), ", "),
                     classes.back());
}

// The text that a prompt pattern turns into `text`.
std::string with_double_braces(std::string_view text) {
  std::string doubled;
  for (const char letter : text) doubled.append(letter == '{' || letter == '}' ? 2 : 1, letter);
  return doubled;
}

std::string pattern_for(const std::vector<std::string>& inputs) {
  if (inputs.size() == 1) return fmt::format("{{{}}}", inputs.front());
  std::vector<std::string> lines;
  lines.reserve(inputs.size());
  for (const std::string& input : inputs) lines.push_back(fmt::format("{0}: {{{0}}}", input));
  return fmt::to_string(fmt::join(lines, "\n"));
}

bool takes_system_prompt(const ModelSource& source, DatasetRecipe data) {
  data.system_prompt = "Be brief.";
  if (data.chat_template == "auto")
    data.chat_template = source.inheritance.chat_template.value_or("auto");
  try {
    Prompter(source.text_folder, data, std::time(nullptr)).encode("Hello");
    return true;
  } catch (const InputError&) {
    return false;
  }
}

// The task goes into the system prompt where it can, since servers add that by themselves.
void word_task(Starter& starter, const Classification& task, const ModelSource& source) {
  const DatasetRecipe data = starter.recipe().dataset;
  const ResultSettings earlier = source.inheritance.settings.value_or(ResultSettings());
  if (data.prompt_pattern || !earlier.prompt_pattern.empty()) return;
  constexpr const char* kReason = "It states the task, so that the untrained model has a chance.";
  const std::string instruction = instruction_for(task);
  const bool is_told = data.system_prompt || !earlier.system_prompt.empty();
  if (!is_told && !takes_system_prompt(source, data)) {
    return starter.choose(
        "dataset.prompt_pattern",
        recipe::escape_variables(fmt::format(
            "{}\n\n{}\n\nLabel:\n", with_double_braces(instruction), pattern_for(task.inputs))),
        kReason);
  }
  if (!is_told)
    starter.choose("dataset.system_prompt", recipe::escape_variables(instruction), kReason);
  if (task.inputs.size() > 1)
    starter.choose("dataset.prompt_pattern", recipe::escape_variables(pattern_for(task.inputs)));
}

void choose_classifier(Starter& starter, const Classification& task, const ModelSource& source) {
  word_task(starter, task, source);
  std::string columns = "completion: " + as_yaml(task.label);
  if (!starter.recipe().dataset.prompt_pattern && task.inputs.size() == 1)
    columns += ", prompt: " + as_yaml(task.inputs.front());
  if (const ColumnNames named = starter.recipe().dataset.columns; named.contains("images"))
    columns += ", images: " + as_yaml(named.at("images"));
  if (!task.unused.empty())
    columns += ", unused: " + as_yaml(fmt::to_string(fmt::join(task.unused, ", ")));
  const std::string reason =
      fmt::format("The column {} has only {} values, so it is the label to learn.",
                  recipe::quote(task.label), task.classes.size());
  log::info("{}", reason);
  starter.choose("dataset.columns", '{' + columns + '}', reason);
}

}  // namespace

void suit_rows(Starter& starter, const ModelSource& source) {
  if (!starter.recipe().dataset.sources.empty()) return;
  if (const auto names = suggest_column_names(starter.recipe().dataset); !names.empty()) {
    starter.choose("dataset.column_names", recipe::write_list(names),
                   "The table has no header. These names follow from what its columns hold.");
  }
  const Recipe recipe = starter.recipe();
  const DatasetRecipe& data = recipe.dataset;
  if (objective_of(recipe).name != objective_of(Recipe()).name ||
      data.format != DatasetFormat::automatic)
    return;
  if (const RowKind kind = kind_of_rows(data); kind != RowKind::examples) {
    const std::string name = kind == RowKind::pairs ? "dpo" : "kto";
    if (!starter.is_left_open(name)) return;
    log::info("The rows judge their replies, so the recipe is for `ftune {}`", name);
    return starter.choose(name, "true");
  }
  if (data.columns.size() > data.columns.count("images") ||
      !starter.is_left_open("dataset.columns"))
    return;
  if (const auto task = find_classification(data)) choose_classifier(starter, *task, source);
}

void suit_evaluation(Starter& starter, const Datasets& data) {
  const Recipe recipe = starter.recipe();
  const bool has_turns = !data.turn_end_ids.empty();
  if (!recipe.validation_dataset || objective_of(recipe).rows != RowKind::examples || !has_turns ||
      !starter.is_left_open("evaluation.metrics") || !has_few_replies(data.train))
    return;
  starter.choose("evaluation.metrics", "[{type: exact_match}]",
                 "The accuracy: the share of held-out rows whose greedy reply is their own.");
  starter.choose("evaluation.best_by", "val_exact_match", "It chooses the step that best/ keeps.");
}

}  // namespace ftune
