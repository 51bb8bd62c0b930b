#include "ops/token_rows.hpp"

#include <functional>

#include <ATen/ops/arange.h>
#include <ATen/ops/eq.h>

#include "ops/matmul.hpp"

namespace ftune::ops {
namespace {

// New tokens have neighbouring ids, so this is mostly one call, and needs no indices on the device.
void for_each_run(const TokenRows& rows,
                  const std::function<void(Tile own, Tile in_table)>& visit) {
  if (rows.value.is_meta()) return;
  const auto ids = rows.ids.accessor<std::int64_t, 1>();
  for (std::int64_t first = 0, end = 1; first < ids.size(0); ++end) {
    if (end < ids.size(0) && ids[end] == ids[end - 1] + 1) continue;
    visit({first, end - first}, {ids[first], end - first});
    first = end;
  }
}

// Scratch memory with a column for each of `rows`.
Tensor new_columns(const TokenRows& rows, const Tensor& like) {
  const std::int64_t count = rows.ids.size(0);
  return scratch({like.size(0), round_up(count, row_alignment(like.options()))}, like.options())
      .narrow(1, 0, count);
}

}  // namespace

void place_rows(const Tensor& table, const std::optional<TokenRows>& rows) {
  if (!rows) return;
  for_each_run(*rows,
               [&](Tile own, Tile in_table) { in_table.of(table).copy_(own.of(rows->value)); });
}

void add_embedding_gradient(const std::optional<TokenRows>& rows, const Tensor& ids,
                            const Tensor& gradient, double scale) {
  if (!rows || !rows->gradient.defined()) return;
  const Tensor own_ids = scratch(rows->ids.sizes(), ids.options());
  Tensor is_own = scratch({ids.size(0), own_ids.size(0)}, ids.options().dtype(at::kBool));
  const Tensor one_hot = new_columns(*rows, gradient);
  for_each_run(*rows, [&](Tile own, Tile in_table) {
    Tensor run = own.of(own_ids);
    at::arange_out(run, in_table.first, in_table.first + in_table.rows, 1);
  });
  if (!ids.is_meta()) one_hot.copy_(at::eq_out(is_own, ids.unsqueeze(1), own_ids));
  matmul(rows->gradient, one_hot.t(), gradient, {.scale = scale, .keep = 1});
}

void add_head_gradient(const std::optional<TokenRows>& rows, const Tensor& products_gradient,
                       const Tensor& hidden) {
  if (!rows || !rows->gradient.defined()) return;
  const Tensor columns = new_columns(*rows, products_gradient);
  for_each_run(*rows, [&](Tile own, Tile in_table) {
    own.columns_of(columns).copy_(in_table.columns_of(products_gradient));
  });
  matmul(rows->gradient, columns.t(), hidden, {.keep = 1});
}

}  // namespace ftune::ops
