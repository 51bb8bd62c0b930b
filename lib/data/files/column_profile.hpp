// What a column holds, going by its cells.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace ftune {

// A classifier has no more classes than this.
constexpr std::size_t most_labels = 100;

bool is_number(std::string_view cell);

class ColumnProfile {
 public:
  using Counts = std::map<std::string, std::int64_t, std::less<>>;

  // Empty cells don't count.
  void add(std::string_view cell);

  bool is_numeric() const { return cells_ > 0 && numbers_ == cells_; }
  // Whether it has sentences, rather than ids, dates or addresses.
  bool is_prose() const;
  // Whether it has a few short values, over and over.
  bool holds_labels() const;

  // How often each value came. Empty once they are too many or too long to be labels.
  const Counts& values() const { return values_; }
  std::int64_t bytes() const { return bytes_; }

 private:
  Counts values_;
  bool is_varied_ = false;
  std::int64_t cells_ = 0;
  std::int64_t numbers_ = 0;
  std::int64_t bytes_ = 0;
  std::int64_t letters_ = 0;
  std::int64_t words_ = 0;
};

}  // namespace ftune
