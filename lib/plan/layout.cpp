#include "plan/layout.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace ftune {
namespace {

// Takes the tensors in `order`, and puts each in the lowest gap that lasts its lifetime.
Layout first_fit(const std::vector<Lifetime>& lifetimes, const std::vector<std::int64_t>& order) {
  Layout layout{.lifetimes = lifetimes, .offsets = std::vector<std::int64_t>(lifetimes.size())};
  std::vector<std::int64_t> placed;  // By offset.
  for (const std::int64_t next : order) {
    const std::int64_t partition = lifetimes[next].partition;
    std::int64_t offset = 0;
    for (const std::int64_t other : placed) {
      if (lifetimes[other].partition != partition) continue;
      if (other >= lifetimes[next].end || next >= lifetimes[other].end) continue;
      if (offset + lifetimes[next].bytes <= layout.offsets[other]) break;
      offset = std::max(offset, layout.offsets[other] + lifetimes[other].bytes);
    }
    layout.offsets[next] = offset;
    if (partition >= std::ssize(layout.sizes)) layout.sizes.resize(partition + 1);
    layout.sizes[partition] = std::max(layout.sizes[partition], offset + lifetimes[next].bytes);
    const auto offset_of = [&](std::int64_t tensor) { return layout.offsets[tensor]; };
    placed.insert(std::ranges::upper_bound(placed, offset, {}, offset_of), next);
  }
  return layout;
}

}  // namespace

std::int64_t peak_live_bytes(const std::vector<Lifetime>& lifetimes, std::int64_t partition) {
  std::vector<std::int64_t> freed(lifetimes.size() + 1);
  std::int64_t alive = 0;
  std::int64_t most = 0;
  for (std::size_t time = 0; time < lifetimes.size(); ++time) {
    const std::int64_t bytes = lifetimes[time].partition == partition ? lifetimes[time].bytes : 0;
    alive += bytes - freed[time];
    freed[lifetimes[time].end] += bytes;
    most = std::max(most, alive);
  }
  return most;
}

// The best layout is hard to find. The better of two greedy ones comes within a few percent of it.
Layout lay_out(std::vector<Lifetime> lifetimes) {
  const auto greedy = [&](auto priority) {
    std::vector<std::int64_t> order(lifetimes.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), priority);
    return first_fit(lifetimes, order);
  };
  Layout largest_first = greedy([&](std::int64_t i) { return lifetimes[i].bytes; });
  Layout longest_first = greedy([&](std::int64_t i) { return lifetimes[i].end - i; });
  const auto total = [](const Layout& layout) {
    return std::reduce(layout.sizes.begin(), layout.sizes.end());
  };
  return std::move(total(largest_first) < total(longest_first) ? largest_first : longest_first);
}

}  // namespace ftune
