#include "ops/rope.hpp"

#include <ATen/ops/cat.h>

#include "kernels/rope.hpp"
#include "ops/dispatch.hpp"

namespace ftune::ops {
namespace {

std::int64_t head_size(const Rotation& rotation) { return 2 * rotation.frequencies.size(0); }

Tensor reference(const Tensor& heads, const Tensor& norm_weight, const Rotation& rotation) {
  Tensor x = heads.to(at::kFloat).unflatten(1, {-1, head_size(rotation)});
  if (norm_weight.defined()) x = rms_norm_reference(x, norm_weight, rotation.norm);
  const Tensor angles = rotation.positions.to(at::kFloat).outer(rotation.frequencies).unsqueeze(1);
  const Tensor cosine = angles.cos();
  const Tensor sine = angles.sin();
  const auto halves = x.chunk(2, -1);
  return at::cat({halves[0] * cosine - halves[1] * sine, halves[1] * cosine + halves[0] * sine}, -1)
      .flatten(1);
}

bool kernel_fits(const Rotation& rotation) {
  return rotation.frequencies.size(0) % kernels::kPack == 0 &&
         head_size(rotation) <= kernels::kWidestHead;
}

kernels::Rotation for_kernel(const Rotation& rotation) {
  return {.positions = rotation.positions.const_data_ptr<std::int64_t>(),
          .frequencies = rotation.frequencies.const_data_ptr<float>(),
          .head_size = static_cast<int>(head_size(rotation)),
          .norm_weight = matrix(rotation.norm.weight),
          .epsilon = static_cast<float>(rotation.norm.epsilon),
          .offset = static_cast<float>(rotation.norm.offset)};
}

}  // namespace

Tensor rope(const Tensor& heads, const Rotation& rotation) {
  expect_shape(heads, {rotation.positions.size(0), round_up(heads.size(1), head_size(rotation))});
  Tensor output = rotation.norm.weight.defined() ? scratch_like(heads) : heads;
  dispatch(
      "rope", heads, {kernel_fits(rotation) && packable({heads}), fp32_copies(7, heads)},
      [&] { output.copy_(reference(heads, rotation.norm.weight, rotation)); },
      [&](kernels::Stream stream) {
        kernels::rope({for_kernel(rotation), matrix(heads), matrix(output)}, stream);
      });
  return output;
}

void rope_backward(const Tensor& heads, const Rotation& rotation, const Tensor& output_gradient,
                   const Tensor& input_gradient) {
  expect_shape(output_gradient, heads.sizes());
  expect_shape(input_gradient, heads.sizes());
  const Tensor& weight_gradient = rotation.norm.weight_gradient;
  const Tensor partials = partials_for(weight_gradient, heads.size(0));
  dispatch(
      "rope", heads,
      {kernel_fits(rotation) && packable({heads, output_gradient, input_gradient}),
       fp32_copies(12, heads)},
      [&] {
        const auto gradients =
            vjp([&](const auto& in) { return reference(in[0], in[1], rotation); },
                {heads, rotation.norm.weight}, output_gradient);
        input_gradient.copy_(gradients[0]);
        if (weight_gradient.defined()) weight_gradient.add_(gradients[1]);
      },
      [&](kernels::Stream stream) {
        kernels::rope_backward({.rotation = for_kernel(rotation),
                                .input = matrix(heads),
                                .output_gradient = matrix(output_gradient),
                                .input_gradient = matrix(input_gradient),
                                .weight_partials = matrix(partials)},
                               stream);
        add_partials(weight_gradient, partials);
      });
}

void scale_queries(const Tensor& queries, const Tensor& positions, const QueryScaling& scaling) {
  expect_shape(queries, {positions.size(0), queries.size(1)});
  if (queries.is_meta()) return;
  const Tensor spans = positions.floor_divide(scaling.span).to(at::kFloat);
  queries.mul_((1 + scaling.strength * spans.log1p()).unsqueeze(1));
}

}  // namespace ftune::ops
