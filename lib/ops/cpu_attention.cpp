// LibTorch's FlashAttention for the CPU, a segment at a time and in fp32. It knows no sinks, but a
// sink only adds to a row's sum of exponentials, and the backward pass is given that sum.
#include "ops/cpu_attention.hpp"

#include <cmath>

#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>

namespace ftune::ops {
namespace {

// [length, heads, ...] as LibTorch takes it, [1, heads, length, ...], and back.
Tensor by_head(const Tensor& tensor) { return tensor.to(at::kFloat).transpose(0, 1).unsqueeze(0); }
Tensor by_token(const Tensor& tensor) { return tensor.squeeze(0).transpose(0, 1); }

struct Segment {
  Tile rows;
  Tile keys;

  // Added to the scores. It is left out when it would be the plain triangle, or hide nothing.
  std::optional<Tensor> mask(const Tensor& like, const AttentionMask& masking) const {
    const std::int64_t earlier = keys.rows - rows.rows;
    const bool is_triangle = earlier == 0 && !masking.looks_ahead(rows);
    if (masking.window.value_or(keys.rows) >= keys.rows && (is_triangle || !masking.causal))
      return std::nullopt;
    const Tensor seen = masking.visible(like, rows, earlier, keys.rows);
    return like.new_full(seen.sizes(), -INFINITY, at::kFloat).masked_fill_(seen, 0);
  }
};

std::vector<Segment> segments_of(const AttentionMask& masking) {
  const auto tile = [](const Segments& all, std::size_t end) {
    return Tile{all.starts[end - 1], all.starts[end] - all.starts[end - 1]};
  };
  std::vector<Segment> segments;
  for (std::size_t end = 1; end < masking.rows.starts.size(); ++end) {
    const Tile rows = tile(masking.rows, end);
    if (rows.rows > 0) segments.push_back({rows, tile(masking.keys, end)});
  }
  return segments;
}

}  // namespace

void cpu_attention(const Heads& heads, const AttentionMask& masking,
                   const AttentionOutput& attended) {
  for (const Segment& segment : segments_of(masking)) {
    const auto& [rows, keys] = segment;
    const std::optional<Tensor> mask = segment.mask(heads.queries, masking);
    const auto [output, of_keys] = at::_scaled_dot_product_flash_attention_for_cpu(
        by_head(rows.of(heads.queries)), by_head(keys.of(heads.keys)),
        by_head(keys.of(heads.values)), /*dropout_p=*/0, /*is_causal=*/masking.causal && !mask,
        mask, masking.scale);
    const Tensor log_sum_exp = rows.of(attended.log_sum_exp).copy_(by_token(of_keys));
    if (heads.sinks.defined()) {
      log_sum_exp.copy_(log_sum_exp.logaddexp(heads.sinks.to(at::kFloat)));
      output.mul_((of_keys - by_head(log_sum_exp)).exp().unsqueeze(3));
    }
    rows.of(attended.output).copy_(by_token(output));
  }
}

void cpu_attention_backward(const Heads& heads, const AttentionMask& masking,
                            const AttentionOutput& attended, const Tensor& output_gradient,
                            const Heads& gradients) {
  for (const Segment& segment : segments_of(masking)) {
    const auto& [rows, keys] = segment;
    const std::optional<Tensor> mask = segment.mask(heads.queries, masking);
    const Tensor dy = by_head(rows.of(output_gradient));
    const Tensor output = by_head(rows.of(attended.output));
    const Tensor log_sum_exp = rows.of(attended.log_sum_exp);
    if (gradients.sinks.defined()) {
      const Tensor shares = (heads.sinks.to(at::kFloat) - log_sum_exp).exp();
      gradients.sinks.sub_((shares * by_token((dy * output).sum(3))).sum(0));
    }
    const auto [of_queries, of_keys, of_values] =
        at::_scaled_dot_product_flash_attention_for_cpu_backward(
            dy, by_head(rows.of(heads.queries)), by_head(keys.of(heads.keys)),
            by_head(keys.of(heads.values)), output, by_head(log_sum_exp), /*dropout_p=*/0,
            /*is_causal=*/masking.causal && !mask, mask, masking.scale);
    rows.of(gradients.queries).copy_(by_token(of_queries));
    keys.of(gradients.keys).copy_(by_token(of_keys));
    keys.of(gradients.values).copy_(by_token(of_values));
  }
}

}  // namespace ftune::ops
