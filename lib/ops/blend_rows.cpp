#include "ops/blend_rows.hpp"

#include "kernels/blend_rows.hpp"
#include "ops/dispatch.hpp"
#include "ops/rows.hpp"

namespace ftune::ops {

Tensor blend_rows(const Tensor& input, const Tensor& table, const RowBlend& blend) {
  const std::int64_t terms = blend.indices.size(0);
  expect_shape(input, {blend.indices.size(1), table.size(1)});
  expect_shape(blend.weights, blend.indices.sizes());
  Tensor output = scratch_like(input);
  dispatch(
      "blend_rows", input, {packable({input, table}), fp32_copies(3, input)},
      [&] {
        const Tensor sum = input.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
        for (std::int64_t term = 0; term < terms; ++term) {
          sum.addcmul_(table.index_select(0, blend.indices[term]),
                       blend.weights[term].unsqueeze(1));
        }
        output.copy_(sum);
      },
      [&](kernels::Stream stream) {
        kernels::blend_rows({.input = matrix(input),
                             .table = matrix(table),
                             .indices = blend.indices.const_data_ptr<std::int64_t>(),
                             .weights = blend.weights.const_data_ptr<float>(),
                             .terms = static_cast<int>(terms),
                             .output = matrix(output)},
                            stream);
      });
  return output;
}

void blend_rows_backward(const Tensor& gradient, const RowBlend& blend,
                         const Tensor& table_gradient) {
  const Tensor weighted = scratch(gradient.sizes(), table_gradient.options());
  for (std::int64_t term = 0; term < blend.indices.size(0); ++term) {
    weighted.copy_(gradient).mul_(blend.weights[term].unsqueeze(1));
    add_rows(table_gradient, blend.indices[term], weighted);
  }
}

}  // namespace ftune::ops
