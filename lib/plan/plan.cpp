#include "plan/plan.hpp"

namespace ftune {

std::vector<MicroBatch> cut(std::span<const std::int64_t> lengths, const Cuts& cuts) {
  std::vector<MicroBatch> batches;
  std::int64_t tokens = 0;
  for (std::int64_t i = 0; i < std::ssize(lengths); ++i) {
    if (batches.empty() || batches.back().count == cuts.most_examples ||
        tokens + lengths[i] > cuts.most_tokens) {
      batches.push_back({.first = i});
      tokens = 0;
    }
    ++batches.back().count;
    tokens += lengths[i];
  }
  return batches;
}

}  // namespace ftune
