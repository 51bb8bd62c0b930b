#include "data/files/column_profile.hpp"

#include <algorithm>
#include <cctype>

#include "recipe/scalars.hpp"
#include "support/strings.hpp"

namespace ftune {

bool is_number(std::string_view cell) { return recipe::parse_real(trim(cell)).has_value(); }

void ColumnProfile::add(std::string_view cell) {
  constexpr std::size_t longest_label = 64;
  constexpr std::int64_t bytes_in_a_word = 6;  // Of scripts that put no blanks between words.
  cell = trim(cell);
  if (cell.empty()) return;
  const std::int64_t foreign = std::ranges::count_if(cell, [](unsigned char c) { return c > 127; });
  ++cells_;
  numbers_ += is_number(cell) ? 1 : 0;
  bytes_ += std::ssize(cell);
  letters_ +=
      foreign + std::ranges::count_if(cell, [](unsigned char c) { return std::isalpha(c); });
  words_ += 1 + std::max<std::int64_t>(std::ranges::count(cell, ' '), foreign / bytes_in_a_word);
  if (is_varied_) return;
  ++values_[std::string(cell)];
  is_varied_ = values_.size() > most_labels || cell.size() > longest_label ||
               cell.find('\n') != std::string_view::npos;
  if (is_varied_) values_.clear();
}

bool ColumnProfile::is_prose() const { return words_ >= 2 * cells_ && 2 * letters_ > bytes_; }

bool ColumnProfile::holds_labels() const {
  constexpr std::int64_t most_words = 4;
  return !values_.empty() && cells_ >= 2 * std::ssize(values_) && words_ <= most_words * cells_;
}

}  // namespace ftune
