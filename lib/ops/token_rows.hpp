// Training a few rows of a frozen table. The passes go on using the table, which is given those
// rows' values first, so that only their gradients need code of their own.
#pragma once

#include <optional>

#include "ops/loss.hpp"
#include "tensor/tensor.hpp"

namespace ftune::ops {

// All three do nothing without `rows`, whose ids must be on the CPU.

void place_rows(const Tensor& table, const std::optional<TokenRows>& rows);

// For a table that embedded `ids`, times `scale`, as `add_rows` would.
void add_embedding_gradient(const std::optional<TokenRows>& rows, const Tensor& ids,
                            const Tensor& gradient, double scale);

// For a table that made products [targets, vocabulary] of `hidden`.
void add_head_gradient(const std::optional<TokenRows>& rows, const Tensor& products_gradient,
                       const Tensor& hidden);

}  // namespace ftune::ops
