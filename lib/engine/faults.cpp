#include "engine/faults.hpp"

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
                                      const ops::TokenGradients& gradients,
                                      const Observer& observer) {
  std::optional<std::string> fault;
  engine.accumulate(batch, gradients, [&](const Place& place, const Tensor& result) {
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
  for (std::string& found : engine.world().all_gather(fault.value_or(""))) {
    if (!found.empty()) return std::move(found);
  }
  return std::nullopt;
}

}  // namespace ftune
