#include "ops/axial_rope.hpp"

#include <ATen/ops/stack.h>

#include "kernels/encoder.hpp"
#include "ops/head_matrix.hpp"

namespace ftune::ops {

void axial_rope(const Tensor& heads, const AxialRotation& rotation, bool backward) {
  expect_shape(rotation.positions, {rotation.positions.size(0), heads.size(0)});
  const std::int64_t pairs = rotation.frequencies.size(0);
  const std::int64_t run = pairs / rotation.parts;
  const double sine_factor = backward ? -rotation.amplitude : rotation.amplitude;
  dispatch(
      "axial_rope", heads, kAllInputs,
      [&] {
        const Tensor positions = rotation.positions.index_select(0, rotation.axes).t();
        const Tensor angles =
            (positions.to(at::kFloat) * rotation.frequencies).reshape({-1, 1, rotation.parts, run});
        const Tensor cosine = angles.cos().mul_(rotation.amplitude);
        const Tensor sine = angles.sin().mul_(sine_factor);
        const Tensor rotated = heads.narrow(2, 0, 2 * pairs).unflatten(2, {rotation.parts, 2, run});
        const std::vector<Tensor> x = rotated.to(at::kFloat).unbind(3);
        rotated.copy_(at::stack({x[0] * cosine - x[1] * sine, x[1] * cosine + x[0] * sine}, 3));
      },
      [&](kernels::Stream stream) {
        const kernels::Matrix all = matrix(side_by_side(heads));
        kernels::axial_rope({.input = all,
                             .output = all,
                             .positions = rotation.positions.const_data_ptr<std::int64_t>(),
                             .axes = rotation.axes.const_data_ptr<std::int64_t>(),
                             .frequencies = rotation.frequencies.const_data_ptr<float>(),
                             .head_size = static_cast<int>(heads.size(2)),
                             .pairs = static_cast<int>(pairs),
                             .run = static_cast<int>(run),
                             .cosine_factor = static_cast<float>(rotation.amplitude),
                             .sine_factor = static_cast<float>(sine_factor)},
                            stream);
      });
}

}  // namespace ftune::ops
