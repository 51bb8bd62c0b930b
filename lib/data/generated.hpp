// The columns that `ftune generate --input` adds to a row, and by which training knows the row.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "support/json.hpp"

namespace ftune {

struct ReplyColumns {
  // From 1. Rows that have `reply` already get `reply_2`, and so on.
  explicit ReplyColumns(int number);

  std::string reply;
  std::string finish_reason;
  std::string episode;  // Only for a reply with tools.

  bool is_free_in(Json& row) const;
  void write(Json& row, std::string_view text, bool finished) const;
  bool was_cut_off(const Json& row) const;
  // Whether the row had the column `key` before it got these.
  bool come_after(const std::string& key, const Json& row) const;

  bool operator==(const ReplyColumns&) const = default;
};

// The last that were added to `row`, if any.
std::optional<ReplyColumns> find_reply_columns(const Json& row);

// Whether `key` is one of any that were added to `row`.
bool is_reply_column(const std::string& key, const Json& row);

}  // namespace ftune
