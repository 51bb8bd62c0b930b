#include "data/load.hpp"

#include <algorithm>
#include <utility>

#include "data/cache.hpp"
#include "data/prepare.hpp"
#include "data/prompt_set.hpp"
#include "data/settings.hpp"
#include "data/sources.hpp"
#include "data/split.hpp"
#include "data/summary.hpp"
#include "recipe/objectives/declaration.hpp"
#include "recipe/result_settings.hpp"

namespace ftune {
namespace {

std::vector<std::int32_t> find_special_ids(const Dataset& dataset, const Tokenizer& tokenizer) {
  std::vector<bool> is_used(tokenizer.size());
  for (std::int64_t i = 0; i < dataset.size(); ++i) {
    const Example example = dataset[i];
    for (const std::int32_t id : example.ids) {
      if (id < std::ssize(is_used)) is_used[id] = true;
    }
  }
  std::vector<std::int32_t> ids;
  for (std::int32_t id = 0; id < std::ssize(is_used); ++id) {
    if (is_used[id] && tokenizer.is_added(id)) ids.push_back(id);
  }
  return ids;
}

// The JSON object `arguments`, with those of `more` that it lacks.
std::string with_defaults(const std::string& arguments, const Json& more) {
  if (more.empty()) return arguments;
  Json all = Json::parse(arguments);
  for (const auto& item : more.items()) all.emplace(item.key(), Json(item.value()));
  return all.dump();
}

Datasets make_datasets(const Recipe& recipe, const ModelText& model,
                       const std::vector<Path>& train_files,
                       const std::vector<Path>& validation_files, Notes& notes) {
  Preparer preparer(model, recipe.model.max_seq_length, notes);
  const ObjectiveDeclaration objective = objective_of(recipe);
  const auto prepare = [&](const DatasetRecipe& given, const std::string& section,
                           const std::vector<Path>& files) {
    const DatasetRecipe data = without_empty_wording(given);
    if (objective.rows != RowKind::prompts)
      return preparer.prepare(data, section, files, objective.rows);
    return prepare_prompts(data, section, files, model, preparer.load_tokenizer(), objective,
                           notes);
  };
  const PreparedSet train = prepare(recipe.dataset, "dataset", train_files);
  Datasets sets{.train = train.dataset, .chat_template = train.chat_template};
  const Wording& shared = train.shared_wording;
  sets.template_args = with_defaults(recipe.dataset.template_args, train.decided_arguments);
  if (!shared.arguments.empty())
    sets.template_args = merge_template_args(sets.template_args, shared.arguments.dump());
  sets.system_prompt = shared.system_prompt;
  sets.prompt_pattern = shared.prompt_pattern;
  sets.turn_end_ids = train.turn_end_ids;
  std::string validation_origin = "the training rows";
  if (const auto& validation = recipe.validation_dataset; validation && validation->fraction) {
    Split split = hold_out(train.dataset, *validation->fraction, recipe.seed);
    sets.train = std::move(split.kept);
    sets.validation = std::move(split.held_out);
  } else if (validation) {
    DatasetRecipe data = validation->dataset;
    data.template_args = with_defaults(data.template_args, train.decided_arguments);
    PreparedSet own = prepare(data, "validation_dataset", validation_files);
    check_overlap(sets.train, own.dataset, notes);
    sets.validation = std::move(own.dataset);
    validation_origin = own.origin;
  }

  summarize("dataset", sets.train, train.origin, notes);
  if (sets.validation) summarize("validation_dataset", *sets.validation, validation_origin, notes);
  if (const auto& tokenizer = preparer.tokenizer()) {
    sets.special_ids = find_special_ids(sets.train, *tokenizer);
  }
  return sets;
}

}  // namespace

Datasets load_datasets(const Recipe& recipe, const ModelText& model) {
  const std::vector<Path> train_files = find_files(recipe.dataset, "dataset");
  std::vector<Path> validation_files;
  if (recipe.validation_dataset && !recipe.validation_dataset->fraction) {
    validation_files = find_files(recipe.validation_dataset->dataset, "validation_dataset");
  }
  std::vector<Path> files = train_files;
  files.insert(files.end(), validation_files.begin(), validation_files.end());

  const std::optional<std::string> key = cache_key(recipe, model, files);
  if (key) {
    if (std::optional<Datasets> cached = load_cached(*key)) return *std::move(cached);
  }
  Notes notes;
  Datasets sets = make_datasets(recipe, model, train_files, validation_files, notes);
  // A file that changed meanwhile would leave examples under the key of other rows.
  if (key && key == cache_key(recipe, model, files)) store_in_cache(*key, sets, notes);
  return sets;
}

}  // namespace ftune
