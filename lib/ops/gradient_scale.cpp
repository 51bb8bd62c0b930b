#include "ops/gradient_scale.hpp"

#include <array>
#include <limits>

#include <ATen/ops/amax.h>
#include <ATen/ops/linalg_vector_norm.h>

#include "kernels/guard.hpp"

namespace ftune::ops {
namespace {

// The level follows the main loss, which can be all but zero while an auxiliary one is not.
constexpr double kLowestShrunk = 0x1p-10;
// Either way. Sums in fp32 have the range to be multiplied by that much.
constexpr double kFurthestScale = 0x1p48;
constexpr int kExponentBits = 0x7f800000;
// The most that the level exceeds the head's gradient by. An auxiliary loss's gradient is enlarged
// with the main one's, and has to stay in range.
constexpr double kMostAboveHead = 0x1p8;

Tensor largest_magnitude(const Tensor& matrix) {
  Tensor largest = scratch({1}, matrix.options().dtype(at::kFloat));
  if (matrix.is_meta()) return largest;
  Tensor element = largest[0];
  at::linalg_vector_norm_out(element, matrix, std::numeric_limits<double>::infinity(), std::nullopt,
                             /*keepdim=*/false, at::kFloat);
  return largest;
}

}  // namespace

Tensor gradient_level(const Tensor& head_gradient, const Tensor& loss_scale) {
  constexpr double kFirst = kernels::kFirstLossScale;
  Tensor level = largest_magnitude(head_gradient);
  if (level.is_meta()) return level;
  level.mul_(kMostAboveHead * kFirst);
  loss_scale.defined() ? level.clamp_max_(loss_scale) : level.clamp_max_(kFirst);
  return level.div_(kFirst);
}

Tensor scale_to_level(const Tensor& gradient, const Tensor& level, double enough) {
  const Tensor largest = largest_magnitude(gradient);
  Tensor scale = scratch_like(largest);
  if (scale.is_meta()) return scale;
  scale.copy_(largest).clamp_max_(kLowestShrunk).clamp_min_(level).div_(largest);
  const Tensor& to_enough = largest.reciprocal_().mul_(level).mul_(enough);
  scale.clamp_max_(to_enough.nan_to_num_(/*nan=*/1, /*posinf=*/kNeverEnough).clamp_min_(1));
  scale.nan_to_num_(/*nan=*/1, /*posinf=*/1).clamp_(1 / kFurthestScale, kFurthestScale);
  scale.view(at::kInt).bitwise_and_(kExponentBits);
  return scale;
}

Tensor common_scale(const Tensor& gradient, const Tensor& scales) {
  Tensor by_row = scratch(scales.sizes(), scales.options());
  Tensor unscaled = scratch({1}, scales.options());
  Tensor scale = scratch_like(unscaled);
  if (scale.is_meta()) return scale;
  constexpr std::array<std::int64_t, 1> kColumns{1};
  at::linalg_vector_norm_out(by_row, gradient, std::numeric_limits<double>::infinity(),
                             at::IntArrayRef(kColumns),
                             /*keepdim=*/true, at::kFloat);
  at::amax_out(scale, by_row, {0});
  at::amax_out(unscaled, by_row.div_(scales), {0});
  scale.div_(unscaled).nan_to_num_(/*nan=*/1, /*posinf=*/1);
  scale.view(at::kInt).bitwise_and_(kExponentBits);
  return scale;
}

void while_scaled(std::span<const Tensor> sums, const Tensor& scale,
                  const std::function<void()>& add) {
  if (scale.is_meta()) sums = {};
  for (const Tensor& sum : sums) sum.mul_(scale);
  add();
  for (const Tensor& sum : sums) sum.div_(scale);
}

}  // namespace ftune::ops
