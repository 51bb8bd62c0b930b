// Gradients in fp32 can differ by more than fp16's whole range. Multiplying by a power of two
// brings one into that range and loses no bit. Scales are fp32 [1], and the host never reads them.
#pragma once

#include <functional>
#include <limits>
#include <span>

#include "tensor/tensor.hpp"

namespace ftune::ops {

// What blocks bring their gradients to: 1 at the first loss scale, and in proportion to it, so that
// each overflow gives every block more room. It is less where the head's gradient is all but zero.
// `loss_scale` is an fp32 scalar, or undefined for the first.
Tensor gradient_level(const Tensor& head_gradient, const Tensor& loss_scale);

inline constexpr double kNeverEnough = std::numeric_limits<double>::infinity();

// The power of two that brings the largest element of `gradient` to between half of `level` and
// `level`, but that enlarges it no further than to `enough` times that, and shrinks it no further
// than to 2^-10. It is 1 if that element is zero or NaN.
Tensor scale_to_level(const Tensor& gradient, const Tensor& level, double enough = kNeverEnough);

// One scale for the rows of `gradient`, which are multiplied by `scales` [rows, 1]: the power of
// two at which the row that is truly largest is about as large as any is now. Rows of zeros have no
// say.
Tensor common_scale(const Tensor& gradient, const Tensor& scales);

// Runs `add`, which adds terms to `sums` that are `scale` times too large, and leaves the sums as
// the true terms would have.
void while_scaled(std::span<const Tensor> sums, const Tensor& scale,
                  const std::function<void()>& add);

}  // namespace ftune::ops
