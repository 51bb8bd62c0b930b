#include "data/load.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include "data/cache.hpp"
#include "data/joining.hpp"
#include "data/prepare.hpp"
#include "data/prompt_set.hpp"
#include "data/questions.hpp"
#include "data/reward_rows.hpp"
#include "data/sources.hpp"
#include "data/split.hpp"
#include "data/summary.hpp"
#include "recipe/objectives/declaration.hpp"
#include "recipe/result_settings.hpp"

namespace ftune {
namespace {

using Sources = std::vector<DataSource>;

// Not a picture's own, which the processor chose. No model ever reads its placeholder's row.
std::vector<std::int32_t> find_special_ids(const Dataset& dataset, const Tokenizer& tokenizer) {
  std::vector<bool> is_used(tokenizer.size());
  for (std::int64_t i = 0; i < dataset.size(); ++i) {
    Example example = dataset[i];
    std::vector<std::int32_t>& text = example.ids;
    for (const Picture& picture : example.pictures | std::views::reverse)
      text.erase(text.begin() + picture.begin, text.begin() + picture.end);
    for (const std::int32_t id : text) {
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

Datasets make_datasets(const Recipe& recipe, const ModelText& model, const Sources& train_sources,
                       Sources validation_sources, const PictureTokens& pictures, Notes& notes) {
  Preparer preparer(model, pictures, recipe.model.max_seq_length, notes);
  const ObjectiveDeclaration objective = objective_of(recipe);
  const bool reads_prompts = objective.rows == RowKind::prompts;
  const auto prepare = [&](const Sources& sources, std::string_view section) {
    std::vector<PreparedSet> sets;
    for (const DataSource& source : sources) {
      sets.push_back(reads_prompts ? prepare_prompts(source, model, preparer.load_tokenizer(),
                                                     pictures, objective, notes)
                                   : preparer.prepare(source, objective.rows));
    }
    PreparedSet all = join_sources(sets, section);
    if (reads_prompts && sets.size() > 1) all.dataset = with_all_columns(all.dataset);
    return all;
  };
  const PreparedSet train = prepare(train_sources, "dataset");
  const Json decided = decide_thinking(train, "dataset", notes);
  Datasets sets{.train = train.dataset, .chat_template = train.chat_template};
  const Wording& shared = train.shared_wording;
  sets.template_args = with_defaults(recipe.dataset.template_args, decided);
  if (!shared.arguments.empty())
    sets.template_args = merge_template_args(sets.template_args, shared.arguments.dump());
  sets.system_prompt = shared.system_prompt;
  sets.prompt_pattern = shared.prompt_pattern;
  sets.turn_end_ids = train.turn_end_ids;
  std::string validation_origin = "the training rows";
  if (const auto& validation = recipe.validation_dataset; validation && validation->fraction) {
    const double fraction = *validation->fraction;
    // Format 1 had no sources, and only their content shows which of their rows are the same.
    Split split = model.split_by == SplitBy::tokens && train_sources.size() == 1
                      ? hold_out_by_tokens(train.dataset, fraction, recipe.seed)
                      : hold_out(train.dataset, train.row_keys, fraction, recipe.seed);
    sets.held_out_rows = std::move(split.held_out_rows);
    sets.train = std::move(split.kept);
    sets.validation = std::move(split.held_out);
  } else if (validation) {
    for (DataSource& source : validation_sources)
      source.recipe.template_args = with_defaults(source.recipe.template_args, decided);
    PreparedSet own = prepare(validation_sources, "validation_dataset");
    check_overlap(sets.train, own.dataset, notes);
    sets.validation = std::move(own.dataset);
    validation_origin = own.origin;
  }

  if (sets.train.picture_count() + sets.validation.value_or(Dataset()).picture_count() > 0)
    sets.pictures = pictures.processor();

  summarize("dataset", sets.train, train.origin, notes);
  summarize_mixture(recipe, sets.train, notes);
  if (sets.validation) summarize("validation_dataset", *sets.validation, validation_origin, notes);
  if (const auto& tokenizer = preparer.tokenizer()) {
    sets.special_ids = find_special_ids(sets.train, *tokenizer);
  }
  return sets;
}

Datasets find_or_make(const Recipe& recipe, const ModelText& model, const Sources& train,
                      const Sources& validation) {
  std::vector<Path> files;
  for (const Sources* sources : {&train, &validation}) {
    for (const DataSource& source : *sources)
      std::ranges::transform(source.files, std::back_inserter(files), &DataFile::path);
  }
  const std::optional<std::string> key = cache_key(recipe, model, files);
  if (key) {
    if (std::optional<Datasets> cached = load_cached(*key)) return *std::move(cached);
  }
  Notes notes;
  const PictureTokens pictures = model.pictures(recipe);
  Datasets sets = make_datasets(recipe, model, train, validation, pictures, notes);
  // A file that changed meanwhile would leave examples under the key of other rows, and no key
  // covers the files of pictures, not even of those whose rows were left out.
  if (key && !pictures.was_needed() && key == cache_key(recipe, model, files))
    store_in_cache(*key, sets, notes);
  return sets;
}

}  // namespace

Datasets load_datasets(const Recipe& recipe, const ModelText& model) {
  const Sources train = find_sources(recipe.dataset, "dataset");
  Sources validation;
  if (recipe.validation_dataset && !recipe.validation_dataset->fraction)
    validation = find_sources(recipe.validation_dataset->dataset, "validation_dataset");
  Datasets sets = find_or_make(recipe, model, train, validation);
  if (!recipe.evaluation.metrics.empty())
    add_questions(sets, validation.empty() ? train : validation, recipe, model);
  // A question may have a picture that its example lost to truncation.
  if (!sets.pictures && sets.questions && sets.questions->picture_count() > 0)
    sets.pictures = model.pictures(recipe).processor();
  return sets;
}

}  // namespace ftune
