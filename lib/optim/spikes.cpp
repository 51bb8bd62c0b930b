#include "optim/spikes.hpp"

#include <algorithm>
#include <vector>

namespace ftune {

std::optional<double> SpikeDetector::judge(double value) const {
  if (recent_.size() < fewest_) return std::nullopt;
  std::vector<double> sorted(recent_.begin(), recent_.end());
  std::ranges::sort(sorted);
  const double median = sorted[sorted.size() / 2];
  return value > factor_ * median ? std::optional(median) : std::nullopt;
}

std::optional<double> SpikeDetector::add(double value) {
  constexpr std::size_t kMost = 32;
  const std::optional<double> usual = judge(value);
  recent_.push_back(value);
  if (recent_.size() > kMost) recent_.pop_front();
  return usual;
}

}  // namespace ftune
