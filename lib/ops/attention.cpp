#include "ops/attention.hpp"

#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include "ops/dispatch.hpp"

namespace ftune::ops {
namespace {

Tensor reference(const Heads& heads, const Visibility& visibility) {
  // Each segment as [1, heads, length, head_size].
  const auto split = [](const Tensor& tensor, const Segments& segments) {
    std::vector<std::int64_t> lengths;
    for (std::size_t i = 1; i < segments.starts.size(); ++i) {
      lengths.push_back(segments.starts[i] - segments.starts[i - 1]);
    }
    return tensor.to(at::kFloat).transpose(0, 1).unsqueeze(0).split_with_sizes(lengths, 2);
  };
  const auto queries = split(heads.queries, visibility.rows);
  const auto keys = split(heads.keys, visibility.keys);
  const auto values = split(heads.values, visibility.keys);

  std::vector<Tensor> outputs;
  for (std::size_t i = 0; i < queries.size(); ++i) {
    const std::int64_t rows = queries[i].size(2);
    const std::int64_t earlier = keys[i].size(2) - rows;
    std::optional<Tensor> mask;  // Left out when it would be the plain triangle.
    if (earlier > 0 || visibility.window.value_or(rows) < rows) {
      mask = queries[i].new_ones({rows, earlier + rows}, at::kBool).tril(earlier);
      if (visibility.window) mask = mask->triu(earlier - *visibility.window + 1);
    }
    const Tensor output = at::scaled_dot_product_attention(
        queries[i], keys[i], values[i], mask, /*dropout_p=*/0,
        /*is_causal=*/!mask, visibility.scale, /*enable_gqa=*/true);
    outputs.push_back(output.squeeze(0).transpose(0, 1));
  }
  return at::cat(outputs).contiguous();
}

// The kernel is LibTorch's variable-length FlashAttention, in its deterministic mode.
bool kernel_fits(const Heads& heads) {
  const std::int64_t head_size = heads.queries.size(2);
  return heads.queries.scalar_type() != at::kFloat && head_size % 8 == 0 && head_size <= 256;
}

std::int64_t keys_before(const Visibility& visibility) { return visibility.window.value_or(0) - 1; }

}  // namespace

void attention(const Heads& heads, const Visibility& visibility, const Attended& attended) {
  const std::int64_t head_size = heads.keys.size(2);
  expect_shape(heads.queries, {visibility.rows.starts.back(), heads.queries.size(1), head_size});
  expect_shape(heads.keys, {visibility.keys.starts.back(), heads.values.size(1), head_size});
  expect_shape(heads.values, heads.keys.sizes());
  dispatch(
      "attention", heads.queries, kernel_fits(heads),
      [&] { attended.output.copy_(reference(heads, visibility)); },
      [&](kernels::Stream /*current*/) {
        const auto results = at::_flash_attention_forward(
            heads.queries, heads.keys, heads.values, visibility.rows.device_starts,
            visibility.keys.device_starts, visibility.rows.longest, visibility.keys.longest,
            /*dropout_p=*/0, /*is_causal=*/true, /*return_debug_mask=*/false,
            std::optional(visibility.scale), keys_before(visibility), /*window_size_right=*/0);
        attended.output.copy_(std::get<0>(results));
        attended.log_normalizers.copy_(std::get<1>(results).t());
      });
}

void attention_backward(const Heads& heads, const Visibility& visibility, const Attended& attended,
                        const Tensor& output_gradient, const Heads& gradients) {
  const auto write = [&](const Tensor& queries, const Tensor& keys, const Tensor& values) {
    gradients.queries.copy_(queries);
    gradients.keys.copy_(keys);
    gradients.values.copy_(values);
  };
  expect_shape(output_gradient, heads.queries.sizes());
  dispatch(
      "attention", heads.queries, kernel_fits(heads),
      [&] {
        const auto found =
            pull_back([&](const auto& in) { return reference({in[0], in[1], in[2]}, visibility); },
                      {heads.queries, heads.keys, heads.values}, output_gradient);
        write(found[0], found[1], found[2]);
      },
      [&](kernels::Stream /*current*/) {
        const Tensor no_dropout = output_gradient.new_empty({2}, at::kUInt64);
        auto [queries, keys, values] = at::_flash_attention_backward(
            output_gradient, heads.queries, heads.keys, heads.values, attended.output,
            attended.log_normalizers.t().contiguous(), visibility.rows.device_starts,
            visibility.keys.device_starts, visibility.rows.longest, visibility.keys.longest,
            /*dropout_p=*/0, /*is_causal=*/true, no_dropout, no_dropout, visibility.scale,
            keys_before(visibility),
            /*window_size_right=*/0);
        write(queries, keys, values);
      });
}

}  // namespace ftune::ops
