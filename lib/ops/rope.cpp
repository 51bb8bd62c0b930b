#include "ops/rope.hpp"

#include <ATen/ops/cat.h>

#include "kernels/rope.hpp"
#include "ops/head_matrix.hpp"

namespace ftune::ops {
namespace {

// By the rotation's angles if `direction` is 1, and back by them if it is -1.
Tensor rotated(const Tensor& x, const Rotation& rotation, double direction) {
  const Tensor positions = rotation.axes.defined()
                               ? rotation.positions.t().index_select(1, rotation.axes)
                               : rotation.positions.unsqueeze(1);
  const Tensor angles = (positions.to(at::kFloat) * rotation.frequencies).unsqueeze(1);
  const Tensor cosine = angles.cos().mul_(rotation.amplitude);
  const Tensor sine = angles.sin().mul_(direction * rotation.amplitude);
  const std::int64_t pairs = rotation.frequencies.size(0);
  const auto parts = x.split_with_sizes({pairs, pairs, x.size(2) - 2 * pairs}, 2);
  return at::cat(
      {parts[0] * cosine - parts[1] * sine, parts[1] * cosine + parts[0] * sine, parts[2]}, 2);
}

Tensor reference(const Tensor& heads, const Rotation& rotation) {
  const Norm& norm = rotation.norm;
  const Tensor x = heads.to(at::kFloat);
  return rotated(norm.weight.defined() ? rms_norm_reference(x, norm.weight, norm) : x, rotation, 1);
}

Tensor reference_backward(const Tensor& heads, const Rotation& rotation,
                          const Tensor& output_gradient) {
  Tensor gradient = rotated(output_gradient.to(at::kFloat), rotation, -1);
  if (!rotation.norm.weight.defined()) return gradient;
  return rms_norm_reference_backward(heads, rotation.norm, gradient).input_gradient;
}

bool kernel_fits(const Rotation& rotation, std::int64_t head_size) {
  return rotation.frequencies.size(0) % kernels::kPack == 0 &&
         head_size / 2 % kernels::kPack == 0 && head_size <= kernels::kWidestHead;
}

kernels::Rotation for_kernel(const Rotation& rotation, std::int64_t head_size) {
  return {.positions = rotation.positions.const_data_ptr<std::int64_t>(),
          .axes = rotation.axes.defined() ? rotation.axes.const_data_ptr<std::int64_t>() : nullptr,
          .tokens = rotation.positions.size(-1),
          .frequencies = rotation.frequencies.const_data_ptr<float>(),
          .head_size = static_cast<int>(head_size),
          .rotated = static_cast<int>(2 * rotation.frequencies.size(0)),
          .amplitude = static_cast<float>(rotation.amplitude),
          .norm_weight = matrix(rotation.norm.weight),
          .epsilon = static_cast<float>(rotation.norm.epsilon),
          .offset = static_cast<float>(rotation.norm.offset)};
}

bool norms_all_heads(const Rotation& rotation, const Tensor& heads) {
  return rotation.norm.weight.defined() && rotation.norm.weight.size(0) > heads.size(2);
}

Rotation without_norm(Rotation rotation) {
  rotation.norm = {};
  return rotation;
}

Tensor rotate(const Tensor& heads, const Rotation& rotation) {
  expect_shape(heads, {rotation.positions.size(-1), heads.size(1), heads.size(2)});
  Tensor output = rotation.norm.weight.defined() ? scratch_like(heads) : heads;
  dispatch(
      "rope", heads,
      {kernel_fits(rotation, heads.size(2)) && heads_are_packable({heads}), fp32_copies(7, heads)},
      [&] { output.copy_(reference(heads, rotation)); },
      [&](kernels::Stream stream) {
        kernels::rope(
            {for_kernel(rotation, heads.size(2)), head_matrix(heads), head_matrix(output)}, stream);
      });
  return output;
}

void rotate_backward(const Tensor& heads, const Rotation& rotation, const Tensor& output_gradient,
                     const Tensor& input_gradient) {
  expect_shape(output_gradient, heads.sizes());
  expect_shape(input_gradient, heads.sizes());
  const Tensor& weight_gradient = rotation.norm.weight_gradient;
  const Tensor partials = partials_for(weight_gradient, heads.size(0));
  dispatch(
      "rope", heads,
      {kernel_fits(rotation, heads.size(2)) &&
           heads_are_packable({heads, output_gradient, input_gradient}),
       fp32_copies(12, heads)},
      [&] { input_gradient.copy_(reference_backward(heads, rotation, output_gradient)); },
      [&](kernels::Stream stream) {
        kernels::rope_backward({.rotation = for_kernel(rotation, heads.size(2)),
                                .input = head_matrix(heads),
                                .output_gradient = head_matrix(output_gradient),
                                .input_gradient = head_matrix(input_gradient),
                                .weight_partials = matrix(partials)},
                               stream);
        add_partials(weight_gradient, partials);
      });
}

}  // namespace

Tensor rope(const Tensor& heads, const Rotation& rotation) {
  if (!norms_all_heads(rotation, heads)) return rotate(heads, rotation);
  const Tensor normed = scratch_like(heads);
  add_norm(side_by_side(heads), {}, rotation.norm, side_by_side(normed));
  return rotate(normed, without_norm(rotation));
}

Tensor rope_into_cache(const Unrotated& queries, const Unrotated& keys, const Unrotated& values,
                       const PagedKv& paged) {
  Tensor rotated = scratch_like(queries.heads);
  const std::int64_t size = rotated.size(2);
  expect_shape(queries.rotation.positions, {rotated.size(0)});
  const auto rotate = [](const Unrotated& part) {
    return reference(part.heads, part.rotation).to(part.heads.dtype());
  };
  const auto job = [&](const Unrotated& part, const Tensor& output) {
    return kernels::Rope{for_kernel(part.rotation, size), head_matrix(part.heads),
                         head_matrix(output)};
  };
  dispatch(
      "rope_into_cache", rotated,
      {kernel_fits(queries.rotation, size) &&
           heads_are_packable({queries.heads, keys.heads, values.heads}),
       fp32_copies(9, rotated)},
      [&] {
        rotated.copy_(rotate(queries));
        store_in_kv_cache(rotate(keys), rotate(values), paged);
      },
      [&](kernels::Stream stream) {
        kernels::rope_into_cache(
            {{job(queries, rotated), job(keys, paged.pages.keys), job(values, paged.pages.values)},
             for_kernel(paged)},
            stream);
      });
  return rotated;
}

void rope_backward(const Tensor& heads, const Rotation& rotation, const Tensor& output_gradient,
                   const Tensor& input_gradient) {
  if (!norms_all_heads(rotation, heads)) {
    rotate_backward(heads, rotation, output_gradient, input_gradient);
    return;
  }
  const Tensor normed_gradient = scratch_like(heads);
  rotate_backward(heads, without_norm(rotation), output_gradient, normed_gradient);
  add_norm_backward(side_by_side(heads), rotation.norm, side_by_side(normed_gradient),
                    side_by_side(input_gradient).zero_());
}

void scale_queries(const Tensor& queries, const Tensor& positions, const QueryScaling& scaling) {
  expect_shape(queries, {positions.size(0), queries.size(1), queries.size(2)});
  if (queries.is_meta()) return;
  const Tensor spans = positions.floor_divide(scaling.span).to(at::kFloat);
  queries.mul_((1 + scaling.strength * spans.log1p()).view({-1, 1, 1}));
}

}  // namespace ftune::ops
