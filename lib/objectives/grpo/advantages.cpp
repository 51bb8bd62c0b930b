#include "objectives/grpo/advantages.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

namespace ftune {
namespace {

std::vector<double> present(std::span<const std::optional<double>> values) {
  std::vector<double> found;
  for (const std::optional<double>& value : values) {
    if (value) found.push_back(*value);
  }
  return found;
}

double mean(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

double deviation(const std::vector<double>& values) {
  const double middle = mean(values);
  double squares = 0;
  for (const double value : values) squares += (value - middle) * (value - middle);
  return std::sqrt(squares / (static_cast<double>(values.size()) - 1));
}

}  // namespace

std::vector<double> advantages(std::span<const std::optional<double>> rewards,
                               std::int64_t group_size, ScaleRewards scaling) {
  constexpr double kSteadying = 1e-4;
  const double of_batch = deviation(present(rewards));
  std::vector<double> result(rewards.size());
  for (std::int64_t first = 0; first < std::ssize(rewards); first += group_size) {
    const std::vector<double> group = present(rewards.subspan(first, group_size));
    // The mean of equal numbers can round to another one.
    if (std::ranges::adjacent_find(group, std::not_equal_to()) == group.end()) continue;
    const double middle = mean(group);
    const double spread = scaling == ScaleRewards::group ? deviation(group) : of_batch;
    const double divisor = scaling == ScaleRewards::none ? 1 : spread + kSteadying;
    for (std::int64_t i = first; i < first + group_size; ++i)
      result[i] = (rewards[i].value_or(middle) - middle) / divisor;
  }
  return result;
}

double mean_of(std::span<const std::optional<double>> values) { return mean(present(values)); }

}  // namespace ftune
