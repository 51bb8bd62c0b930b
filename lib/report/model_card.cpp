#include "report/model_card.hpp"

#include <algorithm>
#include <vector>

#include <fmt/ranges.h>

#include "recipe/objectives/declaration.hpp"
#include "recipe/scalars.hpp"
#include "recipe/scores.hpp"
#include "recipe/sources.hpp"
#include "report/run_files.hpp"
#include "report/shareable.hpp"
#include "report/usage_code.hpp"
#include "support/strings.hpp"
#include "text/utf8.hpp"

namespace ftune {
namespace {

// Longer than any run of backticks in `text`.
std::string fence_for(std::string_view text, std::size_t least) {
  std::string fence(least, '`');
  while (text.find(fence) != std::string_view::npos) fence += '`';
  return fence;
}

std::string code(std::string_view given) {
  std::string text = printable(given);
  std::ranges::replace(text, '\n', ' ');
  const std::string fence = fence_for(text, 1);
  return fmt::format("{0}{1}{2}{1}{0}", fence, fence.size() > 1 ? " " : "", text);
}

std::string block(std::string_view language, std::string_view lines) {
  return fmt::format("{0}{1}\n{2}{0}\n", fence_for(lines, 3), language, printable(lines));
}

// Without a recipe, it says nothing of the training.
std::string front_matter(const Recipe* recipe, const RunSummary& summary,
                         const ResultSettings& settings, bool adapter) {
  std::vector<std::string_view> tags{"ftune"};
  if (recipe != nullptr) tags.push_back(objective_of(*recipe).name);
  if (summary.adapter) tags.emplace_back("lora");
  std::string yaml = fmt::format(
      "---\nlibrary_name: {}\npipeline_tag: {}\ntags: [{}]\n", adapter ? "peft" : "transformers",
      settings.vision_modules.empty() ? "text-generation" : "image-text-to-text",
      fmt::join(tags, ", "));
  // The Hub refuses a card that names a local folder here.
  if (const std::string id = hub_id_of(summary.base_model);
      !id.empty() && (recipe == nullptr || !recipe->model.random_weights))
    yaml += fmt::format("base_model: {}\n", recipe::quote(id));
  if (recipe == nullptr) return yaml + "---\n";
  std::vector<std::string> datasets;
  for (const Path& path : paths_in(recipe->dataset)) {
    if (path.is_relative()) datasets.push_back(recipe::quote(path.string()));
  }
  if (!datasets.empty()) yaml += fmt::format("datasets: [{}]\n", fmt::join(datasets, ", "));
  return yaml + "---\n";
}

std::string sources(const DatasetRecipe& data) {
  constexpr std::size_t kMost = 5;
  const std::vector<Path> paths = paths_in(data);
  std::vector<std::string> names;
  for (const Path& path : std::span(paths).first(std::min(kMost, paths.size())))
    names.push_back(code(shareable_name(path)));
  if (paths.size() > kMost) names.push_back(fmt::format("and {} more", paths.size() - kMost));
  return fmt::format("{}", fmt::join(names, ", "));
}

std::string training(const Recipe& recipe, const RunSummary& summary, const History& history) {
  const ObjectiveDeclaration objective = objective_of(recipe);
  const std::string noun = fmt::format("{}s", objective.row_noun);
  std::string list = fmt::format("- Base model: {}{}\n", code(shareable_name(summary.base_model)),
                                 recipe.model.random_weights ? ", but with random weights" : "");
  if (objective.teacher)
    list += fmt::format("- Teacher: {}\n", code(shareable_name(objective.teacher->model.name)));
  if (!summary.tuning.empty()) list += fmt::format("- Trained: {}\n", code(summary.tuning));
  const auto counted = [&](std::int64_t count) {
    return count > 0 ? fmt::format("{} {}", human_count(count), noun) : noun;
  };
  list += fmt::format(
      "- Data: {}{}, from {}\n", counted(summary.examples),
      summary.tokens > 0 ? fmt::format(" of {} tokens in all", human_count(summary.tokens)) : "",
      sources(recipe.dataset));
  if (const auto& validation = recipe.validation_dataset) {
    list += fmt::format("- Validation: {}, {}\n", counted(summary.validation_examples),
                        validation->fraction ? "held out from the same rows"
                                             : "from " + sources(validation->dataset));
  }
  if (!objective.rewards.empty()) {
    std::vector<std::string> names;
    names.reserve(objective.rewards.size());
    for (const RewardRecipe& reward : objective.rewards)
      names.push_back(fmt::format("{} (weight {})", code(reward.name), reward.weight));
    list += fmt::format("- Rewards: {}\n", fmt::join(names, ", "));
  }
  const StepSchedulerRecipe& steps = recipe.step_scheduler;
  const std::string batch =
      steps.global_batch_tokens
          ? fmt::format("up to {} tokens", human_count(*steps.global_batch_tokens))
          : fmt::format("{} {}s", steps.global_batch_size, objective.batch_noun);
  list += fmt::format("- Steps: {}{}, of {} each{}\n", human_count(history.last_step),
                      history.last_step < summary.total_steps
                          ? fmt::format(" of the run's {}", human_count(summary.total_steps))
                          : "",
                      batch,
                      history.skipped.empty()
                          ? ""
                          : fmt::format("; {} skipped as not finite", history.skipped.size()));
  if (!summary.device.empty()) list += fmt::format("- Hardware: {}\n", summary.device);
  return list;
}

std::string merging(const Merge& merge) {
  return fmt::format(
      "The adapter was merged in {} into {}, after any results were measured. {}\n\n", merge.type,
      merge.quantized.empty() ? "the base"
                              : fmt::format("the dequantized {} base", merge.quantized),
      merge.kl ? fmt::format("The largest KL between the two models, on a made-up text, is {:.3g}.",
                             *merge.kl)
               : "The two models were not compared, for lack of memory.");
}

std::string results(const Recipe& recipe, const History& history) {
  const ObjectiveDeclaration objective = objective_of(recipe);
  std::string table = "| | first | last |\n|---|--:|--:|\n";
  const auto add = [&](const Metric& metric) {
    const auto found = history.series.find(std::string(metric.field));
    if (metric.label.empty() || found == history.series.end()) return;
    const auto cell = [](const Point& point) {
      return fmt::format("{:.4g} (step {})", point.value, human_count(point.step));
    };
    table += fmt::format("| {} | {} | {} |\n", metric.label, cell(found->second.front()),
                         cell(found->second.back()));
  };
  add(objective.headline);
  add(objective.validation);
  for (const Metric& metric : objective.validation_metrics) add(metric);
  for (const RewardRecipe& metric : recipe.evaluation.metrics) {
    std::string label = "Validation " + code(metric.name);
    std::ranges::replace(label, '|', '/');
    add({score_of(metric).field, label});
  }
  for (const Metric& metric : objective.metrics) add(metric);
  return table;
}

// Without their notes, which may quote paths.
std::string verdicts(const Json& checks) {
  if (checks.empty()) return {};
  std::string table =
      "| `ftune verify` check | result | largest difference | threshold |\n|---|---|--:|--:|\n";
  for (const auto& item : checks.items()) {
    const auto figure = [&](const char* key) {
      const Json number = item.value().value(key, Json());
      return number.is_number() ? fmt::format("{:.3g}", number.get<double>()) : "";
    };
    table += fmt::format("| {} | {} | {} | {} |\n", item.key(), item.value().value("result", ""),
                         figure("value"), figure("threshold"));
  }
  return table + '\n';
}

bool has_template(const Path& result) {
  const Path config = result / "tokenizer_config.json";
  return exists(result / "chat_template.jinja") ||
         (exists(config) && !read_json(config).value("chat_template", Json()).is_null());
}

// The code for a result knows a prompt pattern's pictures by the name "image".
ResultSettings with_image_field(ResultSettings settings, const DatasetRecipe& data) {
  if (!data.columns.contains("images")) return settings;
  const std::string field = '{' + data.columns.at("images") + '}';
  if (const std::size_t at = settings.prompt_pattern.find(field); at != std::string::npos)
    settings.prompt_pattern.replace(at, field.size(), "{image}");
  return settings;
}

std::string usage(const Path& result, const ResultSettings& settings, bool adapter) {
  std::string notes;
  if (!settings.system_prompt.empty() || settings.template_args != "{}") {
    notes +=
        "The chat template has the system prompt and the arguments that the model was trained with "
        "as its defaults.\n\n";
  }
  if (!settings.vision_modules.empty()) {
    notes += fmt::format(
        "It was trained on pictures, {}. Load the processor from this folder, which sizes them as "
        "in training.\n\n",
        settings.trained_tower ? "and so were weights of its vision tower or projector"
                               : "with its vision tower and projector frozen");
  }
  if (adapter && settings.quantization == Quantization::fp8) {
    notes +=
        "The adapter was trained on its base in FP8, which transformers can't repeat. "
        "`ftune export --merge` gives a model with those very weights.\n\n";
  }
  return notes + block("python", usage_code(settings, adapter, has_template(result)));
}

}  // namespace

std::string model_card(const Path& result, const Recipe& recipe, const RunSummary& summary,
                       const History& history, std::string_view checks,
                       const std::optional<Merge>& merge) {
  const bool adapter = summary.adapter && !merge;
  const ResultSettings settings =
      with_image_field(read_result_settings(result).value_or(settings_in(recipe)), recipe.dataset);
  const ObjectiveDeclaration objective = objective_of(recipe);
  return utf8::repair(fmt::format(
      "{}\n# {}\n\n{} {}, trained with ftune on {} ({}).\n\n"
      "## Training\n\n{}\n## Results\n\n{}\n{}{}## Use\n\n{}\n"
      "## Recipe\n\nLocal paths are cut to their last names.\n\n{}",
      printable(front_matter(&recipe, summary, settings, adapter)),
      code(RunFiles(recipe.output_dir).name()), adapter ? "A LoRA adapter for" : "A fine-tuned",
      code(shareable_name(summary.base_model)), objective.learns_from, objective.title,
      training(recipe, summary, history), results(recipe, history), verdicts(Json::parse(checks)),
      merge ? merging(*merge) : "", usage(result, settings, adapter),
      block("yaml", shareable_yaml(recipe))));
}

std::string short_model_card(const Path& result, const RunSummary& summary,
                             const std::optional<Merge>& merge) {
  const bool adapter = summary.adapter && !merge;
  const ResultSettings settings = read_result_settings(result).value();
  return utf8::repair(
      fmt::format("{}\n# {} {}\n\nIt was exported with ftune.\n\n{}## Use\n\n{}",
                  printable(front_matter(nullptr, summary, settings, adapter)),
                  adapter ? "A LoRA adapter for" : "A fine-tuned",
                  summary.base_model.empty() ? "model" : code(shareable_name(summary.base_model)),
                  merge ? merging(*merge) : "", usage(result, settings, adapter)));
}

}  // namespace ftune
