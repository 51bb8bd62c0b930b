#pragma once

#include <vector>

#include "optim/adamw.hpp"
#include "optim/guard.hpp"

namespace ftune::optim {

// An update as a transaction: the guard's verdict, and then AdamW on every partition or on none.
class GuardedAdamW {
 public:
  explicit GuardedAdamW(const std::vector<TrainedTensor>& tensors, AllReduce all_reduce = {});

  // Clips the gradients, applies them and zeroes them. If they or `loss` aren't finite, or a result
  // wouldn't be, it only zeroes them.
  Verdict update(const AdamWSettings& settings, double max_gradient_norm, const Tensor& loss) const;

  const Tensor& loss_scale() const { return guard_.loss_scale(); }

  // All that must survive a resume, which copies into these tensors: "updates", the guard's state,
  // and AdamW's. A refused update changes only the guard's.
  std::vector<NamedTensor> state() const;

 private:
  GuardedAdamW(const std::vector<TensorGroup>& groups, AllReduce all_reduce);

  Guard guard_;
  std::vector<AdamW> optimizers_;  // The first one's count of updates is that of all.
};

}  // namespace ftune::optim
