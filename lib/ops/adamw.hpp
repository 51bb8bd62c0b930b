#pragma once

#include <vector>

#include "kernels/adamw.hpp"
#include "tensor/tensor.hpp"

namespace ftune::ops {

using kernels::AdamWSettings;

// All have one shape. All but `value` are contiguous and fp32.
struct TrainedTensor {
  Tensor value;
  Tensor master;
  Tensor gradient;
  Tensor mean;
  Tensor square;
  bool decays = false;
};

// fp64 scalars on the device.
struct Verdict {
  Tensor gradient_norm;  // Before clipping.
  Tensor applied;        // 1 or 0.
};

// Gradient clipping and AdamW, with torch's formulas, over a fixed set of tensors.
class AdamW {
 public:
  explicit AdamW(std::vector<TrainedTensor> tensors);

  // Applies the gradients and zeroes them. If they or `loss` (an fp64 scalar) aren't finite, or a
  // result wouldn't be, it only zeroes them. On a GPU this is decided without the host.
  Verdict update(const AdamWSettings& settings, const Tensor& loss) const;

  const std::vector<TrainedTensor>& tensors() const { return tensors_; }
  // An int64 scalar: how many updates were applied.
  const Tensor& updates() const { return updates_; }

 private:
  void reference(const AdamWSettings& settings, const Tensor& loss, const Verdict& verdict) const;

  std::vector<TrainedTensor> tensors_;
  Tensor updates_;
  Tensor tensor_table_;  // What the kernel reads, as bytes on the device.
  Tensor chunk_table_;
};

}  // namespace ftune::ops
