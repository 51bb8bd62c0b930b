#include "data/prepare.hpp"

#include <algorithm>
#include <limits>
#include <map>
#include <ranges>
#include <set>
#include <utility>
#include <variant>

#include <fmt/ranges.h>

#include "data/collector.hpp"
#include "data/encoder.hpp"
#include "data/files/row_batches.hpp"
#include "data/formats.hpp"
#include "data/pairs.hpp"
#include "data/settings.hpp"
#include "data/slicing.hpp"
#include "data/unread.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

// What a user would want to check: how the file was read, and which columns are used.
std::string describe_reading(const RowFile& file, Json row, const RowLayout& layout,
                             const DatasetRecipe& recipe) {
  std::string text = file.kind();
  ColumnNames guessed = layout.format == DatasetFormat::completion ? layout.columns : ColumnNames();
  std::erase_if(guessed, [&](const auto& column) { return recipe.columns.contains(column.first); });
  if (layout.generated) guessed["completion"] = layout.generated->reply;
  for (const auto& [column, key] : guessed) {
    text += fmt::format(", with \"{}\" as the {}", key, column);
  }
  const std::vector<std::string> unread = unread_keys(row, layout);
  if (!unread.empty()) text += fmt::format("; columns not used: {}", fmt::join(unread, ", "));
  return text;
}

[[noreturn]] void refuse_empty(const Path& path) {
  throw InputError("{}: the file has no rows. Add some, or leave it out", path.string());
}

// The layout of the first row that has one, and its description. Leaves the file at its start.
std::pair<RowLayout, std::string> choose_layout(RowFile& file, const Path& path,
                                                const DatasetRecipe& recipe) {
  constexpr int most_tries = 1000;
  std::string first_problem;
  for (int tries = 0; tries < most_tries; ++tries) {
    const std::optional<Row> row = file.next();
    if (!row) break;
    try {
      const Json values = row->parse();
      const RowLayout layout = detect_layout(values, recipe);
      file.rewind();
      return {layout, describe_reading(file, values, layout, recipe)};
    } catch (const InputError& error) {
      if (!first_problem.empty()) continue;
      first_problem = fmt::format("{}: {}", row->source, error.what());
      if (file.kind() == "JSONL" && !row->text.starts_with('{')) {
        first_problem += ". Expected JSONL: one JSON object a line";
      } else if (file.is_table() && recipe.column_names.empty()) {
        first_problem += ". If the table has no header, name its columns in `column_names`";
      }
    }
  }
  if (!first_problem.empty()) throw InputError("{}", first_problem);
  refuse_empty(path);
}

// The same for judged replies. Each finds its own layout, which always has a single turn.
std::pair<RowLayout, std::string> judged_layout(RowFile& file, const Path& path) {
  if (!file.next()) refuse_empty(path);
  file.rewind();
  return {{DatasetFormat::completion}, std::string(file.kind())};
}

// A reply that was cut off must not teach the model to stop there.
void remove_stop_token(EncodedRow& row) {
  if (row.examples.empty() || row.turn_ends.empty()) return;
  Example& example = row.examples.back();
  const auto backwards = std::views::reverse(example.ids);
  const auto stop = std::ranges::find(backwards, row.turn_ends.front());
  if (stop == backwards.end()) return;
  example.ids.resize(backwards.end() - stop - 1);
  example.is_target.resize(example.ids.size());
}

// What became of one row, or of one that is nested in a row.
struct Outcome {
  std::string source;
  EncodedRow encoded;
  std::string problem;
  RowKey key = 0;
};

// Turns one file's rows into examples. It may be used from several threads at once.
struct RowEncoder {
  const DatasetRecipe* recipe;
  RowLayout layout;
  bool is_table;
  RowKind kind;
  std::int64_t vocabulary;
  std::int64_t max_length;
  const Encoder* encoder;  // Null for `tokens` rows, which need none.
  Path file;
  const PictureTokens* picture_tokens;

  bool has_template() const { return encoder != nullptr && encoder->writer() != nullptr; }

  EncodedRow encode(Json row, const RowLayout& laid_out, RowPictures& pictures) const {
    const bool is_cut_off = laid_out.generated && laid_out.generated->was_cut_off(row);
    Content content = read_content(std::move(row), laid_out, has_template());
    pictures.place(content);
    Wording wording = wording_of(content, laid_out, *recipe);
    EncodedRow encoded;
    if (auto* example = std::get_if<Example>(&content)) {
      encoded.examples.push_back(std::move(*example));
    } else {
      encoded = encoder->encode(std::move(content), max_length, pictures);
    }
    if (is_cut_off) remove_stop_token(encoded);
    for (const Example& example : encoded.examples) check_ids(example);
    encoded.wording = std::move(wording);
    return encoded;
  }

  // It has no examples unless each reply has a target.
  EncodedRow encode_judged(Json row, RowPictures& pictures) const {
    EncodedRow all;
    std::vector<JudgedReply> replies = judged_replies(row, *recipe, kind, has_template());
    pictures.check_other_columns(row, replies.front().layout);
    for (JudgedReply& reply : replies) {
      check_unread(reply.row, reply.layout, *recipe, is_table);
      EncodedRow one = encode(std::move(reply.row), reply.layout, pictures);
      if (one.examples.size() > 1) {
        throw InputError(
            "a reply has several turns, which the chat template can't write in one sequence. Set "
            "train_on to last_turn");
      }
      if (one.examples.empty()) return {};
      if (all.examples.empty()) {
        all = std::move(one);
      } else {
        all.examples.push_back(std::move(one.examples.front()));
        all.remarks.merge(one.remarks);
        if (one.thinks == true) all.thinks = true;
      }
      all.verdicts.push_back(reply.verdict);
    }
    return all;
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
    RowPictures pictures;
    try {
      Json values = row.parse();
      pictures = RowPictures(values, *recipe, file, *picture_tokens);
      if (is_judged(kind)) {
        const RowKey key = key_of_row(values);
        return {{.source = row.source,
                 .encoded = encode_judged(std::move(values), pictures),
                 .key = key}};
      }
      check_layout(values, layout, *recipe);
      pictures.check_other_columns(values, layout);
      check_unread(values, layout, *recipe, is_table);
      parts = unnest(std::move(values), layout);
    } catch (const InputError& error) {
      return {{.source = row.source, .problem = error.what()}};
    }
    if (parts.empty()) return {{.source = row.source}};
    std::vector<Outcome> outcomes(parts.size(), {.source = row.source});
    for (std::size_t i = 0; i < parts.size(); ++i) {
      if (parts.size() > 1) outcomes[i].source += fmt::format("#{}", i + 1);
      outcomes[i].key = key_of_row(parts[i]);
      try {
        outcomes[i].encoded = encode(std::move(parts[i]), layout, pictures);
      } catch (const InputError& error) {
        outcomes[i].problem = error.what();
      }
    }
    return outcomes;
  }
};

}  // namespace

bool names_columns(const Json& row, const DatasetRecipe& recipe, RowKind kind) {
  return is_judged(kind) ? has_verdict(row, recipe, kind) : has_layout(row, recipe);
}

const Tokenizer& Preparer::load_tokenizer() {
  if (!tokenizer_) tokenizer_ = Tokenizer::load(model_->folder);
  return *tokenizer_;
}

PreparedSet Preparer::prepare(const DataSource& source, RowKind kind) {
  const DatasetRecipe& recipe = source.recipe;
  const std::string& section = source.key;
  const bool judged = is_judged(kind);
  if (recipe.prompt_pattern) keys_in_pattern(*recipe.prompt_pattern);
  Collector collector(recipe, section, max_length_);
  PreparedSet set;
  const ChatWriter* writer = nullptr;
  std::map<DatasetFormat, Encoder> encoders;
  std::set<DatasetFormat> formats;
  std::set<std::string> readings{"JSONL"};  // Those that need no mention, or have had one.
  std::int64_t room = recipe.limit.value_or(std::numeric_limits<std::int64_t>::max());

  const HeaderTest is_header = [&](const Json& row) { return names_columns(row, recipe, kind); };
  for (const SlicedFile& sliced : slice_files(source, is_header)) {
    if (room == 0) break;
    const Path& path = sliced.file.path;
    RowFile file = open_slice(sliced, recipe, is_header);
    const auto [layout, reading] =
        judged ? judged_layout(file, path) : choose_layout(file, path, recipe);
    if (readings.insert(reading).second) {
      notes_->info("{}: reading {} as {}", section, path.filename().string(), reading);
    }

    const DatasetFormat format = layout.format;
    RowEncoder rows{.recipe = &recipe,
                    .layout = layout,
                    .is_table = file.is_table(),
                    .kind = kind,
                    .vocabulary = model_->vocabulary,
                    .max_length = max_length_,
                    .file = path,
                    .picture_tokens = &pictures_};
    if (format != DatasetFormat::tokens) {
      const Tokenizer& tokenizer = load_tokenizer();
      if (!encoders.contains(format)) {
        encoders.try_emplace(format, recipe, tokenizer,
                             format == DatasetFormat::text
                                 ? std::nullopt
                                 : choose_template(recipe, model_->folder, tokenizer, model_->now),
                             model_->stop_ids, pictures_);
      }
      rows.encoder = &encoders.at(format);
    }
    if (formats.insert(format).second) {
      check_settings(judged ? without_verdict_columns(recipe) : recipe, section, format,
                     rows.has_template(), *notes_);
      set.origin += fmt::format("{}{} rows", set.origin.empty() ? "" : " and ",
                                judged ? "preference" : format_name(format));
      if (is_single_turn(format)) {
        set.origin += rows.has_template() ? " in the chat template" : " as plain text";
      }
      if (rows.has_template()) writer = rows.encoder->writer();
    }
    map_rows(file, room, rows, [&](Outcome outcome) {
      if (!outcome.problem.empty()) return collector.add_bad(outcome.source, outcome.problem);
      if (judged) {
        collector.add_judged(outcome.source, std::move(outcome.encoded));
      } else {
        collector.add(outcome.source, std::move(outcome.encoded));
      }
      set.row_keys.resize(collector.example_count(), outcome.key);
    });
  }
  pictures_.check();
  set.turn_end_ids = collector.turn_end_ids();
  set.shared_wording = collector.shared_wording();
  const std::optional<bool> thinks = collector.thinks();
  set.dataset = std::move(collector).finish(*notes_);
  if (writer != nullptr) set.chat_template = writer->chat_template().source();
  if (writer != nullptr && thinks) {
    set.thinking_switch = writer->thinking_switch();
    set.thinks = *thinks;
  }
  return set;
}

}  // namespace ftune
