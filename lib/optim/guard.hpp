// The guard against steps that aren't finite, with gradient clipping and dynamic loss scaling. It
// knows no optimizer. On a GPU it decides without the host.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "optim/trained_tensors.hpp"

namespace ftune::optim {

// fp64 scalars.
struct Verdict {
  Tensor gradient_norm;    // Before clipping, and without the loss scale.
  Tensor gradient_factor;  // Clips the gradients, and takes the loss scale out of them.
  Tensor applied;          // 1 or 0.
  Tensor lowered_scale;    // 1 if the update was refused only to go on at a lower loss scale, or 0.

  // For an optimizer on another device.
  Verdict to(at::Device device) const;
};

// For sharded tensors: replaces an fp64 scalar on the device with its sum over all ranks.
using AllReduce = std::function<void(const Tensor&)>;

class Guard {
 public:
  // There is at least one group.
  Guard(std::vector<TensorGroup> groups, AllReduce all_reduce);

  // Refuses the step unless the gradients and `loss`, an fp64 scalar that is not scaled, are
  // finite. `max_gradient_norm` is infinity for no clipping.
  Verdict judge(const Tensor& loss, double max_gradient_norm) const;
  // After optimizers have had their say in these copies: one's refusal, on any rank, is that of
  // all.
  void agree(std::span<const Verdict> copies) const;
  // Follows the step's outcome with the loss scale, and writes `lowered_scale`.
  void rescale(const Tensor& loss, const Verdict& verdict) const;

  // An fp32 scalar on the first group's device, by which the caller multiplies all gradients. It is
  // 1 unless the values are fp16. Then it halves, down to 1, when the loss is finite but a gradient
  // isn't, and doubles after 200 updates without that.
  const Tensor& loss_scale() const { return loss_scale_; }

  // In fp16, "loss_scale" and "good_steps". A resume copies into them.
  std::vector<NamedTensor> state() const;

 private:
  bool is_spread() const { return all_reduce_ || groups_.size() > 1; }
  Tensor gradient_squares() const;

  std::vector<TensorGroup> groups_;
  AllReduce all_reduce_;
  Tensor loss_scale_;
  Tensor good_steps_;  // Updates since the scale last changed or gradients overflowed.
};

}  // namespace ftune::optim
