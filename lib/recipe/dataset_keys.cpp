#include "recipe/dataset_keys.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include <fmt/ranges.h>

#include "recipe/scalars.hpp"
#include "recipe/sources.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"

namespace ftune::recipe {
namespace {

using Names = std::vector<std::string>;

constexpr Range times_seen{"above 0 and up to 10,000", [](double x) { return x > 0 && x <= 1e4; },
                           R"("exclusiveMinimum": 0, "maximum": 10000)"};

// Unlike other names, those in a list keep their blanks.
Type<Names> column_names() {
  Type<Names> type = names();
  type.read = [read = type.read](const Value& value,
                                 const Context& context) -> std::optional<Names> {
    std::optional<Names> found = read(value, context);
    if (!found) return std::nullopt;
    if (value.is_list()) {
      found->clear();
      for (const Value& item : value.children) found->emplace_back(trim(item.text));
    }
    std::set<std::string> seen;
    for (const std::string& name : *found) {
      if (seen.insert(lower_case(name)).second) continue;
      throw InputError("{}: {} has {} twice; give each column a name of its own", value.place,
                       context.key, quote(name));
    }
    return found;
  };
  return type;
}

template <typename Pick>
std::vector<Key> row_keys(Pick data) {
  return {
      key("path", data, &DatasetRecipe::path, data_sources(),
          "Where the rows are; a list is read in order.")
          .required(),
      key("revision", data, &DatasetRecipe::revision, text(),
          "The branch, tag or commit of a data set on the Hub."),
      key("subset", data, &DatasetRecipe::subset, nullable(text()),
          "The subset of a folder or a Hub data set that has several."),
      key("split", data, &DatasetRecipe::split, text(),
          "The split of a folder or a Hub data set. A slice takes some of the rows, of files too: "
          "train[64:], train[:10%]."),
      key("slice_seed", data, &DatasetRecipe::slice_seed, nullable(whole(0)),
          "Makes the slice a random sample: the rows that it has after shuffle(seed) in the "
          "datasets library."),
      key("format", data, &DatasetRecipe::format,
          choice<DatasetFormat>({"auto", "text", "completion", "chat", "tokens", "sharegpt",
                                 "alpaca", "squad", "hellaswag", "xlam", "prompt"}),
          "What a row holds; auto tells from its columns. prompt is for GRPO and on-policy "
          "distillation."),
      key("column_names", data, &DatasetRecipe::column_names, column_names(),
          "For a table with no header: a name for each column, as in [label, text]."),
      key("columns", data, &DatasetRecipe::columns,
          text_by_name({"text", "prompt", "completion", "messages", "tools", "system",
                        "instruction", "input", "output", "input_ids", "labels", "chosen",
                        "rejected", "label", "images", "unused"}),
          "The rows' own names for columns, as in {prompt: question, completion: answer}. unused "
          "names those that have no bearing, with commas between."),
      key("system_prompt", data, &DatasetRecipe::system_prompt, wording(),
          "A system message for conversations that have none."),
      key("prompt_pattern", data, &DatasetRecipe::prompt_pattern, wording(),
          "Makes the prompt from columns, as in \"Spam or not? {text}\"."),
      key("chat_template", data, &DatasetRecipe::chat_template, template_source(),
          "How turns become text; auto is the model's own template."),
      key("template_args", data, &DatasetRecipe::template_args, json_object(),
          "Variables for the template, as in {enable_thinking: false}."),
      key("response_marker", data, &DatasetRecipe::response_marker, nullable(text()),
          "For text that is already rendered: the targets follow this."),
      key("train_on", data, &DatasetRecipe::train_on,
          choice<TrainOn>({"assistant", "last_turn", "all", "each_turn"}),
          "Which tokens are targets; each_turn makes an example of each reply."),
      key("too_long", data, &DatasetRecipe::too_long,
          choice<TooLong>({"auto", "truncate", "drop", "error", "truncate_left"}),
          "What to do with an example longer than model.max_seq_length; auto splits plain text and "
          "truncates other rows, and truncate_left keeps the end. GRPO never truncates: it "
          "drops a prompt longer than grpo.max_prompt_length."),
      key("truncate_history", data, &DatasetRecipe::truncate_history, boolean(),
          "A chat that is too long first loses its oldest exchanges, but not its system message."),
      key("unwritten_text", data, &DatasetRecipe::unwritten_text,
          choice<UnwrittenText>({"error", "drop"}),
          "What to do with text of a row that the chat template can't write."),
      key("bad_rows", data, &DatasetRecipe::bad_rows, choice<BadRows>({"error", "skip"}),
          "What to do with a row that can't be read."),
      key("shuffle", data, &DatasetRecipe::shuffle, boolean(),
          "Take the examples in a new order each epoch."),
      key("limit", data, &DatasetRecipe::limit, nullable(whole(1)), "Use only this many rows."),
  };
}

// A source is read and written as the `dataset` of a recipe of its own.
const std::vector<Key>& source_keys() {
  static const std::vector<Key> all = [] {
    constexpr auto data = [](auto& recipe) -> auto& { return recipe.dataset; };
    std::vector keys = row_keys(data);
    keys.push_back(key("weight", data, &DatasetRecipe::weight, real(times_seen), ""));
    return keys;
  }();
  return all;
}

void check_source_keys(const Value& entries, const Context& context) {
  if (!entries.is_map()) {
    throw InputError("{}: {} is {}; expected a map, such as {{path: chats.jsonl, weight: 2}}",
                     entries.place, context.key, shown(entries));
  }
  Names known;
  for (const Key& key : source_keys()) known.push_back(key.name);
  for (const Value& entry : entries.children) {
    if (std::ranges::count(known, entry.key) > 0) continue;
    throw InputError("{}: {} has the key {}; a source takes {}.{}", entry.place, context.key,
                     quote(entry.key), fmt::join(known, ", "), did_you_mean(entry.key, known));
  }
}

DatasetRecipe read_source(const Value& entries, const DatasetRecipe& defaults,
                          const Context& context) {
  check_source_keys(entries, context);
  Recipe alone{.dataset = defaults};
  for (const Key& key : source_keys()) {
    Context own = context;
    own.key += "." + key.name;
    const Value* value = entries.find(key.name);
    if (value == nullptr && key.is_required)
      throw InputError("{}: {} is missing; give {}", entries.place, own.key, key.expected);
    if (value != nullptr && !key.read(alone, *value, own)) {
      throw InputError("{}: {} is {}; expected {}", value->place, own.key, shown(*value),
                       key.expected);
    }
  }
  if (std::exchange(alone.dataset.shuffle, defaults.shuffle) != defaults.shuffle) {
    log::warn("{}: {}.shuffle has no effect, since all sources are shuffled together or not at all",
              entries.place, context.key);
  }
  return alone.dataset;
}

bool read_sources(DatasetRecipe& data, const Value& list, const Context& context) {
  if (list.is_null()) return true;
  if (!list.is_list() || list.children.empty()) return false;
  std::vector<DatasetRecipe> sources;
  for (const Value& entries : list.children) {
    Context item = context;
    item.key += fmt::format("[{}]", sources.size());
    sources.push_back(read_source(entries, data, item));
  }
  data.sources = std::move(sources);
  take_shared_wording(data);
  return true;
}

// Only what a source doesn't take from its section, so that an override there still reaches it.
std::string write_sources(const DatasetRecipe& data) {
  if (data.sources.empty()) return "null";
  const Recipe defaults{.dataset = data};
  Names maps;
  for (const DatasetRecipe& source : data.sources) {
    Recipe alone{.dataset = source};
    alone.dataset.shuffle = data.shuffle;
    Names entries;
    for (const Key& key : source_keys()) {
      if (const std::string value = key.write(alone); value != key.write(defaults))
        entries.push_back(fmt::format("{}: {}", key.name, value));
    }
    maps.push_back(fmt::format("{{{}}}", fmt::join(entries, ", ")));
  }
  return fmt::format("[{}]", fmt::join(maps, ", "));
}

std::string json_schema_of_sources() {
  Names properties;
  for (const Key& key : source_keys())
    properties.push_back(quote(key.name) + ": " + key.json_schema);
  return or_word(
      fmt::format(
          R"({{"type": "array", "minItems": 1, "items": {{"type": "object", )"
          R"("properties": {{{}}}, "required": ["path"], "additionalProperties": false}}}})",
          fmt::join(properties, ", ")),
      "null");
}

// `sources` comes last, since the others are its defaults.
template <typename Pick>
std::vector<Key> dataset_keys(Pick data) {
  std::vector keys = row_keys(data);
  keys.front().rivals = {"sources"};
  keys.push_back(
      {.name = "sources",
       .help = "In place of path: several sets of rows. Each takes the keys above, which default "
               "to this section's, and a weight: the times that its rows are seen in an epoch.",
       .expected = "a list of maps, such as [{path: chats.jsonl, weight: 2}], or null",
       .shape = Shape::list,
       .json_schema = json_schema_of_sources(),
       .read = [=](Recipe& recipe, const Value& value,
                   const Context& context) { return read_sources(data(recipe), value, context); },
       .write = [=](const Recipe& recipe) { return write_sources(data(recipe)); }});
  return keys;
}

template <typename Pick>
void settle_sources_of(Recipe& recipe, Pick data, std::string_view name, const PlaceOf& place) {
  const auto place_in_source = [&](std::string_view section, std::string_view key) {
    return place(section, section == name ? "sources" : key);
  };
  for (DatasetRecipe& source : data(recipe).sources) {
    Recipe alone = recipe;
    data(alone) = source;
    settle_objective(alone, place_in_source);
    source = data(alone);
  }
}

}  // namespace

Section dataset_section() {
  return {.name = "dataset",
          .help = "The examples to train on.",
          .keys = dataset_keys([](auto& recipe) -> auto& { return recipe.dataset; })};
}

Section validation_section() {
  constexpr auto validation = [](auto& recipe) -> auto& {
    return recipe.validation_dataset.value();
  };
  constexpr auto read_like_training_set = [](Recipe& recipe) {
    DatasetRecipe& data = recipe.validation_dataset.emplace().dataset;
    data = recipe.dataset;
    data.path.clear();
    data.sources.clear();
    data.split = "validation";
    data.limit.reset();
    data.shuffle = false;
  };
  std::vector keys{key("fraction", validation, &ValidationRecipe::fraction, nullable(real(proper)),
                       "The share of the training set to hold out.")};
  for (Key& shared :
       dataset_keys([=](auto& recipe) -> auto& { return validation(recipe).dataset; })) {
    shared.help.clear();
    keys.push_back(std::move(shared).unless("fraction"));
  }
  return {
      .name = "validation_dataset",
      .help =
          "The examples to measure the loss on; none unless the section is given. It takes "
          "either fraction or the keys of dataset. Those default to the training set's "
          "values, but for path, sources, limit and split, which is validation; the order is never "
          "shuffled.",
      .keys = std::move(keys),
      .switch_on = read_like_training_set,
      .is_on = [](const Recipe& recipe) { return recipe.validation_dataset.has_value(); }};
}

bool has_idle_slice_seed(const Recipe& recipe) {
  std::vector<DatasetRecipe> seeded = all_sources(recipe);
  std::erase_if(seeded, [](const DatasetRecipe& source) { return !source.slice_seed; });
  return !seeded.empty() && std::ranges::none_of(seeded, [](const DatasetRecipe& source) {
    return source.split.ends_with(']');
  });
}

void settle_sources(Recipe& recipe, const PlaceOf& place) {
  settle_sources_of(
      recipe, [](Recipe& whole) -> DatasetRecipe& { return whole.dataset; }, "dataset", place);
  if (!recipe.validation_dataset) return;
  const auto validation = [](Recipe& whole) -> DatasetRecipe& {
    return whole.validation_dataset.value().dataset;
  };
  settle_sources_of(recipe, validation, "validation_dataset", place);
  bool is_weighted = false;
  for (DatasetRecipe& source : validation(recipe).sources) {
    source.shuffle = false;
    if (std::exchange(source.weight, 1) != 1) is_weighted = true;
  }
  if (!is_weighted) return;
  log::warn("{}: a weight has no effect in validation_dataset, since each row counts once",
            place("validation_dataset", "sources"));
}

}  // namespace ftune::recipe
