#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "support/picture.hpp"

namespace ftune {

// What `labels` in a file hold where there is no target.
constexpr std::int32_t no_label = -100;

// One row of data as the model sees it.
struct Example {
  std::vector<std::int32_t> ids;
  // For each of `ids`, 1 if the model learns to predict it. Not shifted, so the first is always 0:
  // nothing comes before it.
  std::vector<std::uint8_t> is_target;
  std::string source;             // "train.jsonl:12"
  std::vector<Picture> pictures;  // In the order of their tokens.

  std::int64_t target_count() const { return std::count(is_target.begin(), is_target.end(), 1); }
};

}  // namespace ftune
