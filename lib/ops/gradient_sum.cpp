#include "ops/gradient_sum.hpp"

#include <unordered_map>

#include "kernels/gradient_sum.hpp"
#include "ops/dispatch.hpp"
#include "ops/matmul.hpp"
#include "ops/rounding.hpp"
#include "ops/rows.hpp"

namespace ftune::ops {
namespace {

// A taller product, such as the head's, has its fp32 result for only some rows at once: 33 tiles of
// 128, which make whole waves on the 132 multiprocessors of an H100.
constexpr std::int64_t kTallestWhole = 16384;
constexpr std::int64_t kProductRows = 4224;

// Which rows of a sum the rows of some terms go to: see kernels/gradient_sum.hpp.
struct Destination {
  std::int64_t first_row = 0;
  Tensor indices;
  Tensor firsts;
};

const std::int64_t* integers_if_any(const Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr<std::int64_t>() : nullptr;
}

Tensor new_terms(const GradientSum& sum, at::IntArrayRef shape) {
  return scratch(shape, sum.values.options().dtype(at::kFloat));
}

void add_rounded(const GradientSum& sum, const Tensor& terms, const Destination& to = {}) {
  const Tensor sums = sum.values.flatten(0, -2);
  expect_shape(terms, {terms.size(0), sums.size(1)});
  const auto add_at = [&](std::int64_t row, const Tensor& rows) {
    const Tensor own = sums.narrow(0, row, rows.size(0));
    round_stochastically(own, rows + own, sum.additions.item<std::int64_t>(), row * sums.size(1));
  };
  const auto reference = [&] {
    if (!to.indices.defined()) return add_at(to.first_row, terms);
    for (std::int64_t i = 0; i < terms.size(0); ++i) {
      if (integers_if_any(to.firsts)[i] == i)
        add_at(integers_if_any(to.indices)[i], terms.narrow(0, i, 1));
    }
  };
  dispatch("add_rounded", terms, kAllInputs, reference, [&](kernels::Stream stream) {
    kernels::add_rounded({.sums = matrix(sums),
                          .terms = matrix(terms),
                          .key = integers_if_any(sum.additions),
                          .first_row = to.first_row,
                          .indices = integers_if_any(to.indices),
                          .firsts = integers_if_any(to.firsts)},
                         stream);
  });
}

// For each index, the place where it first occurs.
Tensor first_occurrences(const Tensor& indices) {
  Tensor firsts = scratch_like(indices);
  const std::int64_t count = indices.size(0);
  const auto reference = [&] {
    std::unordered_map<std::int64_t, std::int64_t> seen;
    for (std::int64_t i = 0; i < count; ++i) {
      firsts.data_ptr<std::int64_t>()[i] =
          seen.try_emplace(integers_if_any(indices)[i], i).first->second;
    }
  };
  dispatch("first_occurrences", indices, kAllInputs, reference, [&](kernels::Stream stream) {
    kernels::first_occurrences(integers_if_any(indices), count, firsts.data_ptr<std::int64_t>(),
                               stream);
  });
  return firsts;
}

}  // namespace

void add_product(const GradientSum& sum, const Tensor& left, const Tensor& right, double scale) {
  if (!sum.in_bf16()) return matmul(sum.values, left, right, {.scale = scale, .keep = 1});
  expect_shape(sum.values, {left.size(0), right.size(1)});
  const std::int64_t rows = left.size(0) > kTallestWhole ? kProductRows : left.size(0);
  for_each_tile(left.size(0), rows, [&](Tile tile) {
    const Tensor terms = new_terms(sum, {tile.rows, right.size(1)});
    matmul(terms, tile.of(left), right, {.scale = scale});
    add_rounded(sum, terms, {.first_row = tile.first});
  });
  sum.additions.add_(1);
}

// A common token has hundreds of rows in a batch, so they are summed before anything is rounded.
void add_to_rows(const GradientSum& sum, const Tensor& indices, const Tensor& rows, double scale) {
  if (!sum.in_bf16()) return add_rows(sum.values, indices, rows, scale);
  const Tensor firsts = first_occurrences(indices);
  const Tensor terms = new_terms(sum, rows.sizes()).zero_();
  add_rows(terms, firsts, rows, scale);
  add_rounded(sum, terms, {.indices = indices, .firsts = firsts});
  sum.additions.add_(1);
}

void add_computed(const GradientSum& sum, const std::function<void(const Tensor&)>& add) {
  if (!sum.in_bf16()) return add(sum.values);
  const Tensor terms = new_terms(sum, sum.values.sizes()).zero_();
  add(terms);
  add_rounded(sum, terms.flatten(0, -2));
  sum.additions.add_(1);
}

}  // namespace ftune::ops
