#include "plan/balance.hpp"

#include <algorithm>
#include <functional>
#include <numeric>

namespace ftune {

// In a layer, a token takes about 24 · width² operations, and 4 · width for each that it sees.
double cost_of(std::int64_t tokens, std::int64_t context, std::int64_t width) {
  const double seen = static_cast<double>(context) + static_cast<double>(tokens) / 2;
  return static_cast<double>(tokens) * (1 + seen / (6 * static_cast<double>(width)));
}

std::vector<std::int64_t> balance_over_ranks(std::span<const double> costs,
                                             const RankInfo& rank_info) {
  std::vector<std::int64_t> items(costs.size());
  std::iota(items.begin(), items.end(), 0);
  std::ranges::stable_sort(items, std::greater(), [&](std::int64_t item) { return costs[item]; });
  std::vector<double> loads(rank_info.ranks);
  std::vector<std::int64_t> own;
  for (const std::int64_t item : items) {
    const auto lightest = std::ranges::min_element(loads);
    *lightest += costs[item];
    if (lightest - loads.begin() == rank_info.rank) own.push_back(item);
  }
  std::ranges::sort(own);
  return own;
}

// An item goes to the rank in whose share of the total its middle lies.
MicroBatch balance_in_order(std::span<const double> costs, const RankInfo& rank_info) {
  const double share =
      std::accumulate(costs.begin(), costs.end(), 0.0) / static_cast<double>(rank_info.ranks);
  MicroBatch run;
  double before = 0;
  for (const double cost : costs) {
    const auto rank =
        std::min(static_cast<std::int64_t>((before + cost / 2) / share), rank_info.ranks - 1);
    if (rank < rank_info.rank) ++run.first;
    if (rank == rank_info.rank) ++run.count;
    before += cost;
  }
  return run;
}

// Bisects for the smallest share at which filling the devices in turn leaves no layer over.
std::vector<std::int64_t> partition_layers(std::span<const std::int64_t> bytes,
                                           std::span<const std::int64_t> rooms) {
  const auto filled_to = [&](double share) {
    std::vector<std::int64_t> counts;
    auto next = bytes.begin();
    for (const std::int64_t room : rooms) {
      double left = share * static_cast<double>(std::max<std::int64_t>(room, 1));
      const auto first = next;
      for (; next != bytes.end() && static_cast<double>(*next) <= left; ++next)
        left -= static_cast<double>(*next);
      counts.push_back(next - first);
    }
    return counts;
  };
  constexpr int kHalvings = 100;
  double too_small = 0;
  double enough = std::accumulate(bytes.begin(), bytes.end(), 0.0);
  for (int i = 0; i < kHalvings; ++i) {
    const double middle = (too_small + enough) / 2;
    const std::vector<std::int64_t> counts = filled_to(middle);
    (std::reduce(counts.begin(), counts.end()) == std::ssize(bytes) ? enough : too_small) = middle;
  }
  return filled_to(enough);
}

}  // namespace ftune
