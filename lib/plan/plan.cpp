#include "plan/plan.hpp"

namespace ftune {

std::vector<MicroBatch> cut(std::span<const std::int64_t> lengths, const Chunking& chunking) {
  std::vector<MicroBatch> batches;
  std::int64_t tokens = 0;
  for (std::int64_t i = 0; i < std::ssize(lengths); ++i) {
    if (batches.empty() || batches.back().count == chunking.most_examples ||
        tokens + lengths[i] > chunking.most_tokens) {
      batches.push_back({.first = i});
      tokens = 0;
    }
    ++batches.back().count;
    tokens += lengths[i];
  }
  return batches;
}

std::vector<MicroBatch> cut_shared(std::span<const SharedLength> lengths,
                                   const Chunking& chunking) {
  std::vector<MicroBatch> batches;
  std::int64_t tokens = 0;
  std::int64_t keys = 0;
  for (std::int64_t i = 0; i < std::ssize(lengths); ++i) {
    const auto [group, shared, own] = lengths[i];
    const std::int64_t added = i > 0 && lengths[i - 1].group == group ? own : shared + own;
    tokens += added;
    keys += shared + added;
    if (batches.empty() || batches.back().count == chunking.most_examples ||
        tokens > chunking.most_tokens || keys > chunking.most_keys) {
      batches.push_back({.first = i});
      tokens = shared + own;
      keys = shared + tokens;
    }
    ++batches.back().count;
  }
  return batches;
}

}  // namespace ftune
