#include "ops/noise.hpp"

#include <ATen/ops/empty.h>

#include "kernels/noise.hpp"
#include "ops/dispatch.hpp"

namespace ftune::ops {
namespace {

// A matrix on the CPU, shaped like `like`, of `element(row, column)`.
template <typename Element>
Tensor tabulate(const Tensor& like, Element element) {
  Tensor table = at::empty(like.sizes(), at::kFloat);
  auto* next = table.data_ptr<float>();
  const std::int64_t columns = like.size(1);
  for (std::int64_t row = 0; row < like.size(0); ++row) {
    for (std::int64_t column = 0; column < columns; ++column) *next++ = element(row, column);
  }
  return table;
}

}  // namespace

void fill_uniform(const Tensor& output, RandomKey key, double bound) {
  const std::int64_t columns = output.size(1);
  dispatch(
      "fill_uniform", output, kAllInputs,
      [&] {
        output.copy_(tabulate(output, [&](std::int64_t row, std::int64_t column) {
          return static_cast<float>(bound) * (2 * key.unit(row * columns + column) - 1);
        }));
      },
      [&](kernels::Stream stream) {
        kernels::fill_uniform(matrix(output), key.value(), static_cast<float>(bound), stream);
      });
}

void add_noise(const Tensor& rows, const Tensor& row_keys, const Tensor& bounds) {
  expect_shape(row_keys, {rows.size(0)});
  expect_shape(bounds, {rows.size(0)});
  const RandomKey key = RandomKey().with("noise");
  dispatch(
      "add_noise", rows, kAllInputs,
      [&] {
        const auto* keys = row_keys.const_data_ptr<std::int64_t>();
        const Tensor noise = tabulate(rows, [&](std::int64_t row, std::int64_t column) {
          return 2 * key.with(keys[row]).unit(column) - 1;
        });
        rows.copy_(rows + noise * bounds.unsqueeze(1));
      },
      [&](kernels::Stream stream) {
        kernels::add_noise({matrix(rows), row_keys.const_data_ptr<std::int64_t>(), key.value(),
                            bounds.const_data_ptr<float>()},
                           stream);
      });
}

}  // namespace ftune::ops
