#include "ops/attention.hpp"

#include <algorithm>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include "kernels/attention.hpp"
#include "ops/cpu_attention.hpp"
#include "ops/head_matrix.hpp"
#include "ops/rows.hpp"

namespace ftune::ops {
namespace {

// On a GPU, LibTorch's attention in fp32 may hold all its scores, so it gets this many at a time.
constexpr std::int64_t kMostScores = 1 << 24;

// Some queries of one segment, and the keys that they see. The last query lines up with the
// last key but `ahead`.
struct Piece {
  Tile rows;
  Tile keys;
  std::int64_t ahead = 0;

  Heads of(const Heads& heads) const {
    return {rows.of(heads.queries), keys.of(heads.keys), keys.of(heads.values), heads.sinks};
  }
};

std::vector<Piece> pieces_of(const Heads& heads, const AttentionMask& masking) {
  const std::vector<std::int32_t>& row_starts = masking.rows.starts;
  const std::vector<std::int32_t>& key_starts = masking.keys.starts;
  std::vector<Piece> pieces;
  for (std::size_t end = 1; end < row_starts.size(); ++end) {
    const Tile rows{row_starts[end - 1], row_starts[end] - row_starts[end - 1]};
    const Tile keys{key_starts[end - 1], key_starts[end] - key_starts[end - 1]};
    const std::int64_t most =
        std::max<std::int64_t>(1, kMostScores / heads.queries.size(1) / keys.rows);
    for (std::int64_t first = 0; first < rows.rows; first += most) {
      const std::int64_t count = std::min(most, rows.rows - first);
      const std::int64_t reach = keys.rows - rows.rows + first + count;
      const std::int64_t seen =
          std::min(reach, count - 1 + std::min(masking.window.value_or(reach), reach));
      const std::int64_t ahead =
          masking.looks_ahead({rows.first + first, count}) ? keys.rows - reach : 0;
      pieces.push_back(
          {{rows.first + first, count}, {keys.first + reach - seen, seen + ahead}, ahead});
    }
  }
  return pieces;
}

Tensor reference(const Heads& piece, const Piece& place, const AttentionMask& masking) {
  const auto by_head = [](const Tensor& tensor) {  // [1, heads, length, head_size]
    return tensor.transpose(0, 1).unsqueeze(0);
  };
  const std::int64_t rows = piece.queries.size(0);
  const std::int64_t earlier = piece.keys.size(0) - place.ahead - rows;
  std::optional<Tensor> mask;  // Left out when it would be the plain triangle.
  const Tensor sinks = piece.sinks.defined() ? piece.sinks.view({-1, 1, 1}) : Tensor();
  if (earlier > 0 || masking.window.value_or(rows) < rows || sinks.defined() ||
      masking.looks_ahead(place.rows))
    mask = masking.visible(piece.queries, place.rows, earlier, place.keys.rows);
  const Tensor output = attention_reference(
      {by_head(piece.queries), by_head(piece.keys), by_head(piece.values), sinks}, mask,
      masking.scale);
  return output.squeeze(0).transpose(0, 1);
}

void reference_backward(const Heads& heads, const AttentionMask& masking,
                        const Tensor& output_gradient, const Heads& gradients) {
  const Tensor key_sums = heads.keys.new_zeros(heads.keys.sizes(), at::kFloat);
  const Tensor value_sums = key_sums.clone();
  for (const Piece& piece : pieces_of(heads, masking)) {
    const auto [queries, keys, values, sinks] = piece.of(heads);
    const auto found =
        vjp([&](const auto& in) { return reference({in[0], in[1], in[2], in[3]}, piece, masking); },
            {queries, keys, values, sinks}, piece.rows.of(output_gradient));
    piece.rows.of(gradients.queries).copy_(found[0]);
    piece.keys.of(key_sums).add_(found[1]);
    piece.keys.of(value_sums).add_(found[2]);
    if (gradients.sinks.defined()) gradients.sinks.add_(found[3]);
  }
  gradients.keys.copy_(key_sums);
  gradients.values.copy_(value_sums);
}

// For any segments: a piece's scores, copies of its keys and values for each head, and the sums.
std::int64_t reference_bytes(const Heads& heads, const AttentionMask& masking) {
  // A segment sees no row twice.
  const std::int64_t longest =
      (masking.keys.sources.defined() ? heads.queries : heads.keys).size(0);
  const std::int64_t for_one_row = heads.queries.size(1) * longest;
  const std::int64_t scores = std::clamp(kMostScores, for_one_row, for_one_row * longest);
  const std::int64_t copies = heads.sinks.defined() ? 24 : 12;
  const std::int64_t floats = 6 * scores + copies * for_one_row * heads.queries.size(2);
  return floats * std::int64_t{sizeof(float)} + fp32_copies(2, heads.keys);
}

bool packable_heads(const Heads& heads) {
  return packable(
      {side_by_side(heads.queries), side_by_side(heads.keys), side_by_side(heads.values)});
}

bool kernel_fits(const Heads& heads, const AttentionMask& masking,
                 const AttentionOutput& attended) {
  const std::int64_t head_size = heads.queries.size(2);
  return heads.queries.scalar_type() != at::kFloat && head_size % kernels::kPack == 0 &&
         head_size <= kernels::kWidestAttentionHead && masking.scale > 0 && packable_heads(heads) &&
         packable({side_by_side(attended.output)});
}

Tensor new_schedule(const Tensor& keys) {
  return scratch({kernels::attention_schedule_size(keys.size(0))}, keys.options().dtype(at::kInt));
}

// Also for many keys, which don't use it: the plan is made for the largest batch. In fp32 there is
// no kernel to use it.
Tensor new_by_head(const Heads& heads) {
  if (heads.queries.size(1) == heads.keys.size(1) || heads.keys.scalar_type() == at::kFloat)
    return {};
  return scratch(
      {std::min(heads.keys.size(0), kernels::kFewKeys), 2 * side_by_side(heads.queries).size(1)},
      heads.keys.options());
}

kernels::Attention job(const Heads& heads, const AttentionMask& masking,
                       const AttentionOutput& attended, const Tensor& schedule) {
  constexpr std::int64_t kWidest = kernels::kWidestWindow;
  return {.queries = matrix(side_by_side(heads.queries)),
          .keys = matrix(side_by_side(heads.keys)),
          .values = matrix(side_by_side(heads.values)),
          .output = matrix(side_by_side(attended.output)),
          .log_sum_exp = attended.log_sum_exp.data_ptr<float>(),
          .row_starts = masking.rows.device_starts.data_ptr<std::int32_t>(),
          .key_starts = masking.keys.device_starts.data_ptr<std::int32_t>(),
          .segments = static_cast<int>(masking.rows.starts.size() - 1),
          .heads = static_cast<int>(heads.queries.size(1)),
          .group = static_cast<int>(heads.queries.size(1) / heads.keys.size(1)),
          .head_size = static_cast<int>(heads.queries.size(2)),
          .window = static_cast<int>(std::min(masking.window.value_or(kWidest), kWidest)),
          .scale = static_cast<float>(masking.scale),
          .sinks = matrix(heads.sinks),
          .schedule = schedule.data_ptr<std::int32_t>(),
          .reach = masking.reach.defined() ? masking.reach.const_data_ptr<std::int32_t>() : nullptr,
          .causal = masking.causal};
}

void expect_shapes(const Heads& heads, const AttentionMask& masking,
                   const AttentionOutput& attended) {
  const std::int64_t tokens = masking.rows.starts.back();
  const std::int64_t kv_heads = heads.keys.size(1);
  const std::int64_t head_size = heads.keys.size(2);
  expect_shape(heads.queries, {tokens, round_up(heads.queries.size(1), kv_heads), head_size});
  expect_shape(heads.keys, {masking.keys.starts.back(), kv_heads, head_size});
  expect_shape(heads.values, heads.keys.sizes());
  expect_shape(attended.output, heads.queries.sizes());
  expect_shape(attended.log_sum_exp, {tokens, heads.queries.size(1)});
  if (masking.reach.defined()) expect_shape(masking.reach, {tokens, 2});
}

// Here and in `backward`, the keys lie as `masking.keys` has them.
void forward(const Heads& heads, const AttentionMask& masking, const AttentionOutput& attended) {
  expect_shapes(heads, masking, attended);
  const Tensor schedule = new_schedule(heads.keys);
  dispatch(
      "attention", heads.queries,
      {kernel_fits(heads, masking, attended), reference_bytes(heads, masking)},
      [&] {
        if (heads.queries.is_cpu()) {
          cpu_attention(heads, masking, attended);
          return;
        }
        for (const Piece& piece : pieces_of(heads, masking))
          piece.rows.of(attended.output).copy_(reference(piece.of(heads), piece, masking));
      },
      [&](kernels::Stream stream) {
        kernels::attention(job(heads, masking, attended, schedule),
                           compute_capability(schedule.device()), stream);
      });
}

void backward(const Heads& heads, const AttentionMask& masking, const AttentionOutput& attended,
              const Tensor& output_gradient, const Heads& gradients) {
  expect_shapes(heads, masking, attended);
  expect_shape(output_gradient, heads.queries.sizes());
  expect_shape(gradients.queries, heads.queries.sizes());
  expect_shape(gradients.keys, heads.keys.sizes());
  expect_shape(gradients.values, heads.values.sizes());
  const Tensor schedule = new_schedule(heads.keys);
  const Tensor statistics = scratch({heads.queries.size(1), 2, heads.queries.size(0)},
                                    heads.queries.options().dtype(at::kFloat));
  const Tensor by_head = new_by_head(heads);
  const bool fits = kernel_fits(heads, masking, attended) && packable_heads(gradients) &&
                    packable({side_by_side(output_gradient)});
  dispatch(
      "attention", heads.queries, {fits, reference_bytes(heads, masking)},
      [&] {
        if (heads.queries.is_cpu()) {
          cpu_attention_backward(heads, masking, attended, output_gradient, gradients);
        } else {
          reference_backward(heads, masking, output_gradient, gradients);
        }
      },
      [&](kernels::Stream stream) {
        kernels::AttentionBackward backward{job(heads, masking, attended, schedule)};
        backward.output_gradient = matrix(side_by_side(output_gradient));
        backward.query_gradient = matrix(side_by_side(gradients.queries));
        backward.key_gradient = matrix(side_by_side(gradients.keys));
        backward.value_gradient = matrix(side_by_side(gradients.values));
        backward.statistics = statistics.data_ptr<float>();
        backward.by_head = matrix(by_head);
        backward.sink_gradient = matrix(gradients.sinks);
        kernels::attention_backward(backward, compute_capability(schedule.device()), stream);
      });
}

// Copying a parent's keys before each child's costs far less than computing them again, and leaves
// the kernels one run of keys for each segment.
Heads gathered(const Heads& heads, const Tensor& sources) {
  const auto gather = [&](const Tensor& by_head) {
    return gather_rows(side_by_side(by_head), sources).unflatten(1, by_head.sizes().slice(1));
  };
  return {heads.queries, gather(heads.keys), gather(heads.values), heads.sinks};
}

void sum_by_source(const Tensor& gradient, const Tensor& sources, const Tensor& by_key) {
  const Tensor sums = scratch(side_by_side(gradient).sizes(), gradient.options().dtype(at::kFloat));
  add_rows(sums.zero_(), sources, side_by_side(by_key));
  side_by_side(gradient).copy_(sums);
}

}  // namespace

bool AttentionMask::looks_ahead(Tile queries) const {
  return !causal || (reach.defined() && queries.of(reach).any().item<bool>());
}

Tensor AttentionMask::visible(const Tensor& like, Tile queries, std::int64_t earlier,
                              std::int64_t key_count) const {
  Tensor seen = like.new_ones({queries.rows, key_count}, at::kBool);
  if (causal && reach.defined()) {
    const Tensor places = at::arange(key_count, reach.options());
    const Tensor last = places.narrow(0, earlier, queries.rows) + queries.of(reach).select(1, 1);
    seen = places <= last.unsqueeze(1);
  } else if (causal) {
    seen.tril_(earlier);
  }
  if (window) seen.triu_(earlier - *window + 1);
  return seen;
}

// A sink becomes one more key, which meets the queries in one more element of their heads.
Tensor attention_reference(Heads heads, std::optional<Tensor> mask, double scale) {
  auto& [queries, keys, values, sinks] = heads;
  const std::int64_t head_size = queries.size(3);
  for (Tensor* each : {&queries, &keys, &values}) *each = each->to(at::kFloat);
  if (sinks.defined()) {
    const Tensor logits = sinks.to(at::kFloat).expand_as(queries.narrow(3, 0, 1));
    queries = at::cat({queries, logits / scale}, 3);
    keys = at::constant_pad_nd(keys, {0, 1, 1, 0});
    keys.select(2, 0).select(2, head_size).fill_(1);
    values = at::constant_pad_nd(values, {0, 1, 1, 0});
    mask = at::constant_pad_nd(mask.value(), {1, 0}, true);
  }
  return at::scaled_dot_product_attention(queries, keys, values, mask, /*dropout_p=*/0,
                                          /*is_causal=*/!mask, scale, /*enable_gqa=*/true)
      .narrow(3, 0, head_size);
}

void attention(const Heads& heads, const AttentionMask& masking, const AttentionOutput& attended) {
  const Tensor& sources = masking.keys.sources;
  forward(sources.defined() ? gathered(heads, sources) : heads, masking, attended);
}

void attention_backward(const Heads& heads, const AttentionMask& masking,
                        const AttentionOutput& attended, const Tensor& output_gradient,
                        const Heads& gradients) {
  const Tensor& sources = masking.keys.sources;
  if (!sources.defined()) {
    backward(heads, masking, attended, output_gradient, gradients);
    return;
  }
  const Heads seen = gathered(heads, sources);
  const Heads by_key{gradients.queries, scratch_like(seen.keys), scratch_like(seen.values),
                     gradients.sinks};
  backward(seen, masking, attended, output_gradient, by_key);
  sum_by_source(gradients.keys, sources, by_key.keys);
  sum_by_source(gradients.values, sources, by_key.values);
}

}  // namespace ftune::ops
