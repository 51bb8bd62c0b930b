#include "data/prepare.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <set>
#include <utility>
#include <variant>

#include <fmt/ranges.h>

#include "data/collector.hpp"
#include "data/encoder.hpp"
#include "data/files/row_batches.hpp"
#include "data/formats.hpp"
#include "data/settings.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

// The file's name, unless another of the data set's files has it too.
std::string source_name(const Path& path, const std::vector<Path>& files) {
  return std::ranges::count(files, path.filename(), &Path::filename) == 1 ? path.filename() : path;
}

// What a user would want to check: how the file was read, and which columns are used.
std::string describe_reading(const RowFile& file, const Json& row, const Layout& layout,
                             const DatasetRecipe& recipe) {
  std::string text = file.kind();
  for (const auto& [column, key] : layout.columns) {
    if (layout.format == DatasetFormat::completion && !recipe.columns.contains(column)) {
      text += fmt::format(", with \"{}\" as the {}", key, column);
    }
  }
  const std::vector<std::string> unread = unread_keys(row, layout);
  if (!unread.empty()) text += fmt::format("; columns not used: {}", fmt::join(unread, ", "));
  return text;
}

// The layout of the first row that has one, and its description. Leaves the file at its start.
std::pair<Layout, std::string> choose_layout(RowFile& file, const Path& path,
                                             const DatasetRecipe& recipe) {
  constexpr int most_tries = 1000;
  std::string first_problem;
  for (int tries = 0; tries < most_tries; ++tries) {
    const std::optional<Row> row = file.next();
    if (!row) break;
    try {
      const Json values = row->parse();
      const Layout layout = detect_layout(values, recipe);
      file.rewind();
      return {layout, describe_reading(file, values, layout, recipe)};
    } catch (const InputError& error) {
      if (!first_problem.empty()) continue;
      first_problem = fmt::format("{}: {}", row->source, error.what());
      if (file.kind() == "JSONL" && !row->text.starts_with('{')) {
        first_problem += ". Expected JSONL: one JSON object a line";
      }
    }
  }
  if (!first_problem.empty()) throw InputError("{}", first_problem);
  throw InputError("{}: the file has no rows. Add some, or leave it out", path.string());
}

// What became of one row, or of one that is nested in a row.
struct Outcome {
  std::string source;
  std::vector<Encoded> examples;
  std::string problem;
};

// Turns one file's rows into examples. It may be used from several threads at once.
struct RowEncoder {
  const DatasetRecipe* recipe;
  Layout layout;
  std::int64_t vocabulary;
  const Encoder* encoder;  // Null for `tokens` rows, which need none.

  bool has_template() const { return encoder != nullptr && encoder->chat_template(); }

  std::vector<Encoded> encode(Json row) const {
    Content content = read_content(std::move(row), layout, has_template());
    std::vector<Encoded> examples;
    if (auto* example = std::get_if<Example>(&content)) {
      examples.push_back({.example = std::move(*example)});
    } else if (const auto* plain = std::get_if<PlainText>(&content)) {
      examples.push_back(encoder->encode(*plain));
    } else if (recipe->train_on != TrainOn::each_turn) {
      examples.push_back(encoder->encode(std::get<Chat>(std::move(content))));
    } else {
      for (Chat& chat : split_by_turn(std::get<Chat>(content))) {
        examples.push_back(encoder->encode(std::move(chat)));
      }
      if (examples.empty()) examples.emplace_back();  // To be counted as having no target.
    }
    for (const Encoded& encoded : examples) check_ids(encoded.example);
    return examples;
  }

  void check_ids(const Example& example) const {
    for (const std::int32_t id : example.ids) {
      if (id >= vocabulary) {
        throw InputError("token id {} is outside the model's vocabulary of {}; use its tokenizer",
                         id, human_count(vocabulary));
      }
    }
  }

  std::vector<Outcome> operator()(const Row& row) const {
    std::vector<Json> parts;
    try {
      Json values = row.parse();
      check_layout(values, layout, *recipe);
      parts = unnest(std::move(values), layout);
    } catch (const InputError& error) {
      return {{.source = row.source, .problem = error.what()}};
    }
    if (parts.empty()) return {{.source = row.source, .examples = {Encoded()}}};
    std::vector<Outcome> outcomes(parts.size(), {.source = row.source});
    for (std::size_t i = 0; i < parts.size(); ++i) {
      if (parts.size() > 1) outcomes[i].source += fmt::format("#{}", i + 1);
      try {
        outcomes[i].examples = encode(std::move(parts[i]));
      } catch (const InputError& error) {
        outcomes[i].problem = error.what();
      }
    }
    return outcomes;
  }
};

}  // namespace

const Tokenizer& Preparer::load_tokenizer() {
  if (!tokenizer_) tokenizer_ = Tokenizer::load(model_->folder);
  return *tokenizer_;
}

PreparedSet Preparer::prepare(const DatasetRecipe& recipe, const std::string& section,
                              const std::vector<Path>& files) {
  if (recipe.prompt_pattern) keys_in_pattern(*recipe.prompt_pattern);
  Collector collector(recipe, section, max_length_);
  PreparedSet set;
  std::map<DatasetFormat, Encoder> encoders;
  std::set<DatasetFormat> formats;
  std::set<std::string> readings{"JSONL"};  // Those that need no mention, or have had one.
  std::int64_t room = recipe.limit.value_or(std::numeric_limits<std::int64_t>::max());

  for (const Path& path : files) {
    if (room == 0) break;
    RowFile file(path, source_name(path, files),
                 [&](const Json& row) { return has_layout(row, recipe); });
    const auto [layout, reading] = choose_layout(file, path, recipe);
    if (readings.insert(reading).second) {
      notes_->info("{}: reading {} as {}", section, path.filename().string(), reading);
    }

    const DatasetFormat format = layout.format;
    RowEncoder rows{.recipe = &recipe, .layout = layout, .vocabulary = model_->vocabulary};
    if (format != DatasetFormat::tokens) {
      const Tokenizer& tokenizer = load_tokenizer();
      if (!encoders.contains(format)) {
        encoders.try_emplace(format, recipe, tokenizer,
                             format == DatasetFormat::text
                                 ? std::nullopt
                                 : choose_template(recipe, model_->folder, tokenizer, model_->now),
                             model_->stop_ids);
      }
      rows.encoder = &encoders.at(format);
    }
    if (formats.insert(format).second) {
      check_settings(recipe, section, format, rows.has_template(), *notes_);
      set.origin +=
          fmt::format("{}{} rows", set.origin.empty() ? "" : " and ", format_name(format));
      if (is_single_turn(format)) {
        set.origin += rows.has_template() ? " in the chat template" : " as plain text";
      }
      if (rows.has_template()) set.chat_template = rows.encoder->chat_template()->source();
    }
    map_rows(file, room, rows, [&](Outcome outcome) {
      if (!outcome.problem.empty()) collector.add_bad(outcome.source, outcome.problem);
      for (Encoded& encoded : outcome.examples) {
        encoded.example.source = outcome.source;
        collector.add(std::move(encoded));
      }
    });
  }
  set.dataset = std::move(collector).finish(*notes_);
  return set;
}

}  // namespace ftune
