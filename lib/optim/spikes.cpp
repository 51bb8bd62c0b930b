#include "optim/spikes.hpp"

#include <algorithm>
#include <vector>

namespace ftune {

std::optional<double> SpikeDetector::add(double value) {
  constexpr std::size_t kMost = 32;
  std::vector<double> sorted(recent_.begin(), recent_.end());
  recent_.push_back(value);
  if (recent_.size() > kMost) recent_.pop_front();
  if (sorted.size() < fewest_) return std::nullopt;
  std::ranges::sort(sorted);
  const double median = sorted[sorted.size() / 2];
  return value > factor_ * median ? std::optional(median) : std::nullopt;
}

}  // namespace ftune
