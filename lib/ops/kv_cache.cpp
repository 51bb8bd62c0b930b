#include "ops/kv_cache.hpp"

#include <algorithm>

#include <ATen/ops/arange.h>

#include "ops/attention.hpp"
#include "ops/head_matrix.hpp"
#include "ops/spans.hpp"

namespace ftune::ops {
namespace {

using kernels::kPageTokens;
using std::int64_t;

int64_t capacity(const PageTable& table) { return table.pages.size(1) * kPageTokens; }

// The slots of `positions`, which is [rows, any].
Tensor slots_of(const Tensor& positions, const PageTable& table) {
  const Tensor indices = positions + table.starts.unsqueeze(1);
  return table.pages.gather(1, indices.floor_divide(kPageTokens)) * kPageTokens +
         indices.remainder(kPageTokens);
}

Tensor reference(const Tensor& queries, const PagedKv& paged, double scale, int64_t window,
                 const Tensor& sinks) {
  const Tensor last = paged.positions.unsqueeze(1);
  // On a GPU this may be part of a graph, which can't ask how long the sequences are.
  const int64_t seen = last.is_cpu() ? std::min(window, last.max().item<int64_t>() + 1) : window;
  const Tensor positions = last - at::arange(seen, last.options());
  const Tensor slots = slots_of(positions.clamp_min(0), paged.table);
  const auto gather = [&](const Tensor& stored) {
    const Tensor rows = stored.index_select(0, slots.flatten()).to(at::kFloat);
    return rows.unflatten(0, slots.sizes()).transpose(1, 2);
  };
  // The heads that share a key head take the place of a sequence's queries.
  const int64_t kv_heads = paged.pages.keys.size(1);
  const Heads grouped{queries.unflatten(1, {kv_heads, -1}), gather(paged.pages.keys),
                      gather(paged.pages.values),
                      sinks.defined() ? sinks.view({kv_heads, -1, 1}) : sinks};
  return attention_reference(grouped, (positions >= 0).view({-1, 1, 1, seen}), scale).flatten(1, 2);
}

void expect_rows(const PagedKv& paged, int64_t rows) {
  expect_shape(paged.pages.values, paged.pages.keys.sizes());
  expect_shape(paged.table.pages, {rows, paged.table.pages.size(1)});
  expect_shape(paged.table.starts, {rows});
  expect_shape(paged.positions, {rows});
}

}  // namespace

kernels::PagedKv for_kernel(const PagedKv& paged) {
  return {.keys = matrix(side_by_side(paged.pages.keys)),
          .values = matrix(side_by_side(paged.pages.values)),
          .table = paged.table.pages.const_data_ptr<int64_t>(),
          .table_stride = paged.table.pages.stride(0),
          .starts = paged.table.starts.const_data_ptr<int64_t>(),
          .positions = paged.positions.const_data_ptr<int64_t>()};
}

void store_in_kv_cache(const Tensor& keys, const Tensor& values, const PagedKv& paged) {
  const KvCache& pages = paged.pages;
  expect_rows(paged, keys.size(0));
  expect_shape(keys, {keys.size(0), pages.keys.size(1), pages.keys.size(2)});
  expect_shape(values, keys.sizes());
  dispatch(
      "store_in_kv_cache", keys, kAllInputs,
      [&] {
        const Tensor slots = slots_of(paged.positions.unsqueeze(1), paged.table).squeeze(1);
        pages.keys.index_copy_(0, slots, keys);
        pages.values.index_copy_(0, slots, values);
      },
      [&](kernels::Stream stream) {
        kernels::store_in_kv_cache(
            {for_kernel(paged), matrix(side_by_side(keys)), matrix(side_by_side(values))}, stream);
      });
}

void paged_attention(const Tensor& queries, const PagedKv& paged, double scale,
                     std::optional<int64_t> window, const Tensor& output, const Tensor& sinks) {
  const int64_t rows = queries.size(0);
  const int64_t heads = queries.size(1);
  const int64_t kv_heads = paged.pages.keys.size(1);
  const int64_t head_size = paged.pages.keys.size(2);
  expect_rows(paged, rows);
  expect_shape(queries, {rows, round_up(heads, kv_heads), head_size});
  expect_shape(output, queries.sizes());
  const int64_t most = capacity(paged.table);
  const int64_t seen = std::min(window.value_or(most), most);
  const SpanLimits limits(rows);
  expect_shape(paged.table.spans, {limits.table_size});
  const Tensor partials = scratch({limits.partials, heads, head_size + kernels::kPartialExtras},
                                  queries.options().dtype(at::kFloat));
  const bool fits = queries.scalar_type() != at::kFloat &&
                    packable({side_by_side(queries), side_by_side(output)}) &&
                    head_size % kernels::kPack == 0 && head_size <= kernels::kWidestPagedHead;
  // For each slot that a row sees: copies of its key and value, the scores, and indices.
  const int64_t floats =
      rows * seen * ((sinks.defined() ? 8 : 4) * kv_heads * head_size + 4 * heads + 16);
  dispatch(
      "paged_attention", queries, {fits, floats * int64_t{sizeof(float)} + fp32_copies(4, queries)},
      [&] { output.copy_(reference(queries, paged, scale, seen, sinks)); },
      [&](kernels::Stream stream) {
        const auto* const counts = paged.table.spans.const_data_ptr<int64_t>();
        kernels::paged_attention({.paged = for_kernel(paged),
                                  .queries = matrix(side_by_side(queries)),
                                  .output = matrix(side_by_side(output)),
                                  .heads = static_cast<int>(heads),
                                  .group = static_cast<int>(heads / kv_heads),
                                  .head_size = static_cast<int>(head_size),
                                  .window = static_cast<int>(seen),
                                  .scale = static_cast<float>(scale),
                                  .sinks = matrix(sinks),
                                  .spans = reinterpret_cast<const kernels::Span*>(counts + rows),
                                  .span_count = static_cast<int>(limits.in_all),
                                  .spans_of_row = counts,
                                  .most_spans_of_row = static_cast<int>(limits.each_row),
                                  .partials = partials.data_ptr<float>()},
                                 compute_capability(queries.device()), stream);
      });
}

}  // namespace ftune::ops
