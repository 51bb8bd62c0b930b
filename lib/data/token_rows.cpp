#include "data/token_rows.hpp"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <numeric>
#include <string>
#include <utility>

#include "data/json_text.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

std::vector<std::int32_t> read_counts(const Columns& row, const std::string& column,
                                      std::string_view expected) {
  const Json& list = row.list(column);
  if (!list.is_array()) refuse(row.key(column), list, "a list");
  std::vector<std::int32_t> counts;
  for (const Json& count : list) {
    if (!count.is_number_unsigned() ||
        count.get<std::uint64_t>() > std::numeric_limits<std::int32_t>::max()) {
      refuse(fmt::format("{}[{}]", row.key(column), counts.size()), count, expected);
    }
    counts.push_back(count.get<std::int32_t>());
  }
  return counts;
}

// A column with an entry for each of the row's ids.
const Json& per_token(const Columns& row, const std::string& column) {
  const Json& list = row.list(column);
  if (!list.is_array()) refuse(row.key(column), list, "a list");
  const std::size_t size = row.list("input_ids").size();
  if (list.size() != size) {
    throw InputError("{} has length {}; expected {}, as {} has", row.key(column), list.size(), size,
                     row.key("input_ids"));
  }
  return list;
}

std::vector<std::int32_t> packed_lengths(const Columns& row) {
  if (row.has("seq_lengths")) return read_counts(row, "seq_lengths", "a length");
  std::vector<std::int32_t> lengths;
  if (!row.has("position_ids")) return lengths;
  for (const Json& position : per_token(row, "position_ids")) {
    if (position == 0 || lengths.empty()) lengths.push_back(0);
    ++lengths.back();
  }
  return lengths;
}

void apply_labels(const Columns& row, Example& example) {
  const Json& labels = per_token(row, "labels");
  for (std::size_t i = 0; i < labels.size(); ++i) {
    if (labels[i] == no_label) {
      example.is_target[i] = 0;
    } else if (labels[i] != example.ids[i]) {
      refuse(fmt::format("{}[{}]", row.key("labels"), i), labels[i],
             fmt::format("{} or {}, the id at that place: labels are not shifted", no_label,
                         example.ids[i]));
    }
  }
}

void apply_mask(const Columns& row, const std::string& column, Example& example) {
  const Json& mask = per_token(row, column);
  for (std::size_t i = 0; i < mask.size(); ++i) {
    if (mask[i] == 0 || mask[i] == false) {
      example.is_target[i] = 0;
    } else if (mask[i] != 1 && mask[i] != true) {
      refuse(fmt::format("{}[{}]", column, i), mask[i], "0 or 1");
    }
  }
}

}  // namespace

std::vector<Json> unpack_tokens(Json row, const ColumnNames& names) {
  const Columns columns(row, names);
  const std::vector<std::int32_t> lengths = packed_lengths(columns);
  std::vector<Json> rows(lengths.size());
  if (lengths.empty()) {
    rows.push_back(std::move(row));
    return rows;
  }
  const std::int64_t total = std::accumulate(lengths.begin(), lengths.end(), std::int64_t{0});
  if (const std::size_t size = columns.list("input_ids").size(); std::cmp_not_equal(total, size)) {
    throw InputError("seq_lengths add up to {}; expected {}, the length of {}", total, size,
                     columns.key("input_ids"));
  }
  for (const std::string column :
       {"input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks"}) {
    if (!columns.has(column)) continue;
    auto next = per_token(columns, column).begin();
    for (std::size_t i = 0; i < rows.size(); next += lengths[i++]) {
      rows[i][columns.key(column)] = Json::array_t(next, next + lengths[i]);
    }
  }
  return rows;
}

Example read_tokens(const Columns& row) {
  Example example;
  example.ids = read_counts(row, "input_ids", "a token id");
  example.is_target.assign(example.ids.size(), 1);
  if (row.has("attention_mask")) {
    for (const Json& seen : row.list("attention_mask")) {
      if (seen == 0 || seen == false) {
        throw InputError("attention_mask has zeros; remove the padding from the row");
      }
      if (seen != 1 && seen != true) {
        refuse("an item of attention_mask", seen, "1; seq_lengths tell packed examples apart");
      }
    }
  }
  if (row.has("labels") || row.is_renamed("labels")) apply_labels(row, example);
  for (const char* column : {"completion_mask", "assistant_masks"}) {
    if (row.has(column)) apply_mask(row, column, example);
  }
  return example;
}

}  // namespace ftune
