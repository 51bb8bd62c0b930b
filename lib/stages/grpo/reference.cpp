#include "stages/grpo/reference.hpp"

#include "weights/safetensors.hpp"

namespace ftune {

std::int64_t ReferencePolicy::bytes(std::span<const Parameter> parameters) {
  std::int64_t total = 0;
  for (const Parameter& parameter : parameters) {
    if (parameter.tuned) total += parameter.value.numel() * parameter.value.element_size();
  }
  return total;
}

ReferencePolicy::ReferencePolicy(const Model& model) {
  for (const Parameter& parameter : model.parameters) {
    if (!parameter.tuned) continue;
    live_.push_back(parameter.value);
    kept_.push_back(
        {parameter.name, parameter.value.clone(at::MemoryFormat::Contiguous), parameter.shard});
  }
}

void ReferencePolicy::stand_in(const std::function<void()>& work) const {
  trade_places();
  try {
    work();
  } catch (...) {
    trade_places();
    throw;
  }
  trade_places();
}

void ReferencePolicy::trade_places() const {
  for (std::size_t i = 0; i < live_.size(); ++i) {
    for_each_slice(live_[i], [&](Tile rows) {
      const Tensor held = rows.of(live_[i]).clone();
      rows.of(live_[i]).copy_(rows.of(kept_[i].tensor));
      rows.of(kept_[i].tensor).copy_(held);
    });
  }
}

}  // namespace ftune
