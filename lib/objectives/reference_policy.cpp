#include "objectives/reference_policy.hpp"

#include "checkpoint/record.hpp"
#include "checkpoint/store.hpp"
#include "support/error.hpp"
#include "weights/safetensors.hpp"

namespace ftune {

ReferencePolicy::ReferencePolicy(const Model& model, const std::optional<Path>& saved) {
  for (const Parameter& parameter : model.parameters) {
    if (!parameter.tuned) continue;
    live_.push_back(parameter.value);
    kept_.push_back(
        {parameter.name, parameter.value.clone(at::MemoryFormat::Contiguous), parameter.shard});
  }
  if (!saved) return;
  const Path stored = *saved / kReferenceFile;
  if (!exists(stored) && !exists(part_of(stored, 0))) {
    throw InputError(
        "{} lacks the reference policy, which is the model that its run began with. Name the "
        "folder of a run that keeps one, or one of its checkpoints",
        saved->string());
  }
  restore_state(stored, kept_);
}

OutputFile ReferencePolicy::file() const { return state_file(kReferenceFile, kept_); }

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

// By exclusive or, which needs no memory: running out of that halfway would leave a mix of both
// models for the run to save.
void ReferencePolicy::trade_places() const {
  for (std::size_t i = 0; i < live_.size(); ++i) {
    const at::ScalarType bits = live_[i].element_size() == 2 ? at::kShort : at::kInt;
    const Tensor live = live_[i].view(bits);
    const Tensor kept = kept_[i].tensor.view(bits);
    live.bitwise_xor_(kept);
    kept.bitwise_xor_(live);
    live.bitwise_xor_(kept);
  }
}

}  // namespace ftune
