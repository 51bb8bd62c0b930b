#include "ops/axial_rope.hpp"

#include <ATen/ops/stack.h>

#include "kernels/axial_rope.hpp"
#include "ops/head_matrix.hpp"

namespace ftune::ops {
namespace {

Tensor reference(const Tensor& heads, const AxialRotation& rotation, float direction) {
  const Tensor positions = rotation.positions.t().index_select(1, rotation.axes).to(at::kFloat);
  const Tensor angles =
      (positions * rotation.frequencies).unflatten(1, {rotation.parts, -1}).unsqueeze(1);
  const Tensor cosine = angles.cos();
  const Tensor sine = angles.sin().mul_(direction);
  const std::vector<Tensor> x =
      heads.to(at::kFloat).unflatten(2, {rotation.parts, 2, -1}).unbind(3);
  return at::stack({x[0] * cosine - x[1] * sine, x[1] * cosine + x[0] * sine}, 3).flatten(2);
}

// By the rotation's angles if `direction` is 1, and back by them if it is -1.
void rotate(const Tensor& heads, const AxialRotation& rotation, float direction,
            const Tensor& output) {
  const std::int64_t pairs = round_up(rotation.frequencies.size(0), rotation.parts);
  expect_shape(heads, {rotation.positions.size(1), heads.size(1), 2 * pairs});
  expect_shape(rotation.frequencies, {pairs});
  expect_shape(rotation.axes, {pairs});
  expect_shape(output, heads.sizes());
  dispatch(
      "axial_rope", heads,
      {packable({side_by_side(heads), side_by_side(output)}) && pairs <= kernels::kMostAxialPairs,
       fp32_copies(7, heads)},
      [&] { output.copy_(reference(heads, rotation, direction)); },
      [&](kernels::Stream stream) {
        kernels::axial_rope({.input = matrix(side_by_side(heads)),
                             .output = matrix(side_by_side(output)),
                             .positions = rotation.positions.const_data_ptr<std::int64_t>(),
                             .axes = rotation.axes.const_data_ptr<std::int64_t>(),
                             .frequencies = rotation.frequencies.const_data_ptr<float>(),
                             .pairs = static_cast<int>(pairs),
                             .apart = static_cast<int>(pairs / rotation.parts),
                             .direction = direction},
                            stream);
      });
}

}  // namespace

void axial_rope(const Tensor& heads, const AxialRotation& rotation, const Tensor& output) {
  rotate(heads, rotation, 1, output);
}

void axial_rope_backward(const Tensor& gradient, const AxialRotation& rotation) {
  rotate(gradient, rotation, -1, gradient);
}

}  // namespace ftune::ops
