#pragma once

#include <string_view>
#include <vector>

#include "kernels/adamw.hpp"
#include "optim/guard.hpp"
#include "optim/moment.hpp"
#include "optim/trained_tensors.hpp"

namespace ftune::optim {

using kernels::AdamWSettings;

inline constexpr std::string_view kRemainderPrefix = "remainder/";

// AdamW over one group of tensors. The formulas are torch's, and for 8-bit moments those of
// bitsandbytes' CUDA kernel. Verdicts are on the group's device.
class AdamW {
 public:
  explicit AdamW(TensorGroup group);

  at::Device device() const { return group_.device(); }

  // Refuses the step, in `verdict`, if its finite gradients would give a weight or a moment that
  // isn't finite.
  void rehearse(const AdamWSettings& settings, double max_gradient_norm,
                const Verdict& verdict) const;
  // Applies the gradients if `verdict` says so, and zeroes them anyway.
  void apply(const AdamWSettings& settings, const Verdict& verdict) const;

  // A resume copies into these contiguous tensors. The first counts the updates that were applied.
  // The second has "mean/NAME" and "square/NAME", in 8 bits "mean_scale/NAME" and
  // "square_scale/NAME", and of a split master "remainder/NAME".
  const Tensor& updates() const { return updates_; }
  std::vector<NamedTensor> state() const;

  // What the moments of one tensor take.
  static std::int64_t state_bytes(const TrainedTensor& tensor);

 private:
  struct Entry {
    TrainedTensor tensor;
    Moment mean;
    Moment square;
  };
  struct Updated;

  Updated updated(const Entry& entry, const AdamWSettings& settings, const Verdict& verdict) const;
  void commit(const Entry& entry, const Updated& next) const;
  kernels::AdamW job(const AdamWSettings& settings, const Verdict& verdict) const;

  TensorGroup group_;
  std::vector<Entry> entries_;
  Tensor updates_;
  Tensor moment_table_;  // As bytes on the device.
};

}  // namespace ftune::optim
