#include "engine/guard.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

#include <fmt/format.h>

namespace ftune {
namespace {

// The extremes are NaN if any element is, and finding them takes no memory.
bool is_finite(const Tensor& tensor) {
  if (tensor.numel() == 0) return true;
  return std::isfinite(tensor.amax().item<double>()) && std::isfinite(tensor.amin().item<double>());
}

}  // namespace

std::optional<std::string> find_fault(const Engine& engine, const Batch& batch,
                                      const ops::Slopes& slopes, const Observer& observer) {
  std::optional<std::string> fault;
  engine.accumulate(batch, slopes, [&](const Place& place, const Tensor& result) {
    if (observer) observer(place, result);
    if (fault || is_finite(result)) return;
    fault = fmt::format("{}, {} ({})", place.module, place.operation,
                        place.backward ? "backward" : "forward");
  });
  for (const Parameter& parameter : engine.model().parameters) {
    if (!fault && parameter.gradient.defined() && !is_finite(parameter.gradient)) {
      fault = fmt::format("the gradient of {}", parameter.name);
    }
  }
  engine.zero_gradients();
  for (std::string& found : engine.team().gather(fault.value_or(""))) {
    if (!found.empty()) return std::move(found);
  }
  return std::nullopt;
}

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
