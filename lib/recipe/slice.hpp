// A split with a slice of its rows, as the `datasets` library writes it: train[64:], train[:10%].
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace ftune {

// A negative bound counts from the end.
struct Slice {
  std::optional<std::int64_t> from;
  std::optional<std::int64_t> to;
  bool in_percent = false;

  // Whether it takes the same rows however many follow them.
  bool counts_from_start() const {
    return !in_percent && from.value_or(0) >= 0 && to.value_or(0) >= 0;
  }
  // Its first row, and the one after its last, among `rows`.
  std::pair<std::int64_t, std::int64_t> bounds(std::int64_t rows) const;
};

struct SlicedSplit {
  std::string name;
  std::optional<Slice> slice;
};

// Nothing if a bracket in it starts no such slice.
std::optional<SlicedSplit> parse_split(std::string_view text);

inline constexpr std::string_view kExpectedSplit =
    "expected one split, whole or with a slice, as in train[:100], train[-64:] or train[10%:20%]";

}  // namespace ftune
