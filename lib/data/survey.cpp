#include "data/survey.hpp"

#include <algorithm>
#include <functional>
#include <set>
#include <system_error>
#include <utility>

#include "data/files/column_profile.hpp"
#include "data/files/headerless.hpp"
#include "data/json_text.hpp"
#include "data/pairs.hpp"
#include "data/pictures/column.hpp"
#include "data/pictures/marks.hpp"
#include "data/pictures/values.hpp"
#include "data/replies.hpp"
#include "data/settings.hpp"
#include "data/sources.hpp"
#include "data/unread.hpp"
#include "hub/loose_files.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

struct NamedProfile {
  std::string name;
  ColumnProfile profile;
};

RowFile open_any(const DataFile& file, const DatasetRecipe& data) {
  return open_rows(file, data, [&](const Json& row) {
    return has_layout(row, data) || has_prompt_layout(row, data) ||
           has_verdict(row, data, RowKind::labelled);
  });
}

// Until `visit` returns false.
void visit_rows(RowFile& file, const std::function<bool(Json&)>& visit) {
  while (const std::optional<Row> row = file.next()) {
    Json values;
    try {
      values = row->parse();
    } catch (const InputError&) {
      continue;
    }
    if (!visit(values)) return;
  }
}

// The first of the first few rows that supervised training can't take, if there is one.
std::optional<Json> find_misfit(const DatasetRecipe& data) {
  RowFile file = open_any(first_file(data), data);
  std::optional<Json> misfit;
  int left = 1000;
  visit_rows(file, [&](Json& row) {
    try {
      check_unread(row, detect_layout(row, data), data, file.is_table());
    } catch (const InputError&) {
      misfit = row;
    }
    return !misfit && --left > 0;
  });
  return misfit;
}

// Empty if it lists no picture.
std::string filled_picture_column(Json& row, const DatasetRecipe& data) {
  for (const std::string& name : picture_column_names(data.columns)) {
    for (const auto& item : row.items()) {
      if (lower_case(trim(item.key())) == lower_case(name) && !is_blank(item.value()))
        return item.key();
    }
  }
  return "";
}

bool gives_picture(const Json& value, const Path& data_file) {
  const std::optional<SeemingPicture> picture = seeming_picture(value);
  if (!picture || picture->path.empty()) return picture.has_value();
  try {
    std::error_code ignored;
    return is_regular_file(locate_loose_file(data_file, picture->path), ignored);
  } catch (const InputError&) {
    return false;
  }
}

// Unlike other notes on a row, a title or a comment may be the very text to classify.
bool is_bookkeeping(const std::string& key) {
  const std::vector<std::string> words = words_of(key);
  return names_metadata(key) && std::ranges::none_of(words, [](const std::string& word) {
           return word == "title" || word == "comment" || word == "label" ||
                  word.starts_with("lang");
         });
}

// Of all rows, since files are often sorted by their label.
std::vector<NamedProfile> profile_columns(const Json& first, const DatasetRecipe& data) {
  std::vector<NamedProfile> columns;
  for (const auto& item : first.items()) {
    if (!item.value().is_structured() && !is_bookkeeping(item.key()))
      columns.push_back({item.key()});
  }
  const std::vector<DataSource> sources = find_sources(data);
  for (const DataFile& file : sources.front().files) {
    RowFile rows = open_any(file, data);
    visit_rows(rows, [&](Json& row) {
      for (auto& [name, profile] : columns) {
        Json* cell = find_loosely(row, name);
        if (cell != nullptr && cell->is_primitive() && !cell->is_null())
          profile.add(take_text(*cell, name));
      }
      return true;
    });
  }
  return columns;
}

// Its name counts most. A class's name is easier to learn than its number.
int rank_as_label(const NamedProfile& column) {
  const ColumnProfile& profile = column.profile;
  if (profile.values().size() < 2) return 0;
  const std::vector<std::string> words = words_of(column.name);
  if (std::ranges::count(words, "label") + std::ranges::count(words, "labels") > 0)
    return profile.is_numeric() ? 3 : 4;
  if (!profile.holds_labels()) return 0;
  return names_label(column.name) ? 2 : 1;
}

}  // namespace

std::vector<std::string> suggest_column_names(const DatasetRecipe& data) {
  try {
    open_any(first_file(data), without_empty_wording(data));
    return {};
  } catch (const MissingHeader& missing) {
    if (!missing.is_certain()) throw;
    return missing.column_names();
  }
}

RowKind kind_of_rows(const DatasetRecipe& given) {
  const DatasetRecipe data = without_empty_wording(given);
  const std::optional<Json> row = find_misfit(data);
  if (!row) return RowKind::examples;
  if (has_verdict(*row, data, RowKind::pairs)) return RowKind::pairs;
  try {
    const JudgedReply reply =
        judged_replies(*row, data, RowKind::labelled, /*has_template=*/true).front();
    const bool has_reply =
        has_layout(reply.row, data) && is_single_turn(detect_layout(reply.row, data).format);
    return has_reply ? RowKind::labelled : RowKind::examples;
  } catch (const InputError&) {
    return RowKind::examples;
  }
}

bool has_pictures(const DatasetRecipe& given) {
  const DatasetRecipe data = without_empty_wording(given);
  RowFile file = open_any(first_file(data), data);
  bool has_one = false;
  int left = 1000;
  visit_rows(file, [&](Json& row) {
    has_one = !filled_picture_column(row, data).empty() || holds_picture_part(row);
    return !has_one && --left > 0;
  });
  return has_one;
}

std::string suggest_picture_column(const DatasetRecipe& given) {
  const DatasetRecipe data = without_empty_wording(given);
  const DataFile first = first_file(data);
  RowFile file = open_any(first, data);
  std::vector<std::string> keys;
  visit_rows(file, [&](Json& row) {
    if (!filled_picture_column(row, data).empty() || holds_picture_part(row)) return false;
    for (const auto& item : row.items()) {
      if (gives_picture(item.value(), first.path)) keys.push_back(item.key());
    }
    return false;
  });
  return keys.size() == 1 ? keys.front() : "";
}

std::optional<Classification> find_classification(const DatasetRecipe& given) {
  const DatasetRecipe data = without_empty_wording(given);
  std::optional<Json> row = find_misfit(data);
  if (!row || (has_layout(*row, data) && detect_layout(*row, data).format != DatasetFormat::text))
    return std::nullopt;
  std::vector<NamedProfile> columns = profile_columns(*row, data);
  const std::string pictures = filled_picture_column(*row, data);
  std::erase_if(columns, [&](const NamedProfile& column) { return column.name == pictures; });
  if (columns.size() < (pictures.empty() ? 2U : 1U)) return std::nullopt;
  const auto best = std::ranges::max_element(columns, {}, rank_as_label);
  const int rank = rank_as_label(*best);
  if (rank == 0 || std::ranges::count(columns, rank, rank_as_label) > 1) return std::nullopt;

  Classification found{.label = best->name, .is_of_pictures = !pictures.empty()};
  if (found.is_of_pictures) found.inputs.push_back(pictures);
  for (const auto& [value, count] : best->profile.values()) found.classes.push_back(value);
  columns.erase(best);
  for (const NamedProfile& column : columns) {
    const bool is_text = column.profile.is_prose() || lower_case(column.name) == "text";
    if ((columns.size() == 1 && !found.is_of_pictures) || (is_text && rank_as_label(column) < 2)) {
      found.inputs.push_back(column.name);
    } else if (rank_as_label(column) > 0) {
      found.unused.push_back(column.name);
    }
  }
  return found.inputs.empty() ? std::nullopt : std::optional(found);
}

bool has_few_replies(const Dataset& examples) {
  constexpr std::int64_t longest = 16;
  constexpr std::int64_t least_repeats = 4;
  std::set<std::vector<std::int32_t>> replies;
  for (std::int64_t i = 0; i < examples.size(); ++i) {
    const Example example = examples[i];
    const std::int64_t start = prompt_length(example);
    const std::int64_t length = example.target_count();
    if (start < 2 || length > longest) return false;
    replies.emplace(example.ids.begin() + start, example.ids.begin() + start + length);
    if (replies.size() > most_labels) return false;
  }
  return replies.size() > 1 && examples.size() >= least_repeats * std::ssize(replies);
}

}  // namespace ftune
