#include "ops/rows.hpp"

#include "kernels/rows.hpp"
#include "ops/dispatch.hpp"

namespace ftune::ops {
namespace {

kernels::IndexedRows job(const Tensor& table, const Tensor& indices, const Tensor& rows,
                         double scale) {
  return {matrix(table), indices.const_data_ptr<std::int64_t>(), matrix(rows),
          static_cast<float>(scale)};
}

}  // namespace

Tensor gather_rows(const Tensor& table, const Tensor& indices, double scale) {
  Tensor rows = scratch({indices.size(0), table.size(1)}, table.options());
  dispatch(
      "gather_rows", table, {packable({table}), fp32_copies(2, rows)},
      [&] { rows.copy_(table.index_select(0, indices) * scale); },
      [&](kernels::Stream stream) {
        kernels::gather_rows(job(table, indices, rows, scale), stream);
      });
  return rows;
}

void add_rows(const Tensor& table, const Tensor& indices, const Tensor& rows, double scale) {
  expect_shape(rows, {indices.size(0), table.size(1)});
  dispatch(
      "add_rows", table, {packable({table, rows}), fp32_copies(4, rows)},
      [&] { table.index_add_(0, indices, rows.to(table.dtype()), scale); },
      [&](kernels::Stream stream) { kernels::add_rows(job(table, indices, rows, scale), stream); });
}

void copy_rows(const Tensor& to, const Tensor& from) {
  expect_shape(from, to.sizes());
  dispatch(
      "copy_rows", to, {packable({to, from}), 0}, [&] { to.copy_(from); },
      [&](kernels::Stream stream) { kernels::copy_rows({matrix(from), matrix(to)}, stream); });
}

void copy_transposed(const Tensor& to, const Tensor& from) {
  expect_shape(from, {to.size(1), to.size(0)});
  dispatch(
      "copy_transposed", to, {to.element_size() == 2 && packable({to, from}), 0},
      [&] { to.copy_(from.t()); },
      [&](kernels::Stream stream) {
        kernels::transpose(kernels::Copy{matrix(from), matrix(to)}, stream);
      });
}

Tensor as_type(const Tensor& rows, at::ScalarType type) {
  return rows.scalar_type() == type ? rows
                                    : scratch(rows.sizes(), rows.options().dtype(type)).copy_(rows);
}

void scaled_sum(const Tensor& first, const Tensor& second, const Tensor& factor,
                const Tensor& output) {
  expect_shape(first, output.sizes());
  if (second.defined()) expect_shape(second, output.sizes());
  dispatch(
      "scaled_sum", output, {packable({first, second, output}), fp32_copies(3, output)},
      [&] {
        const Tensor sum = second.defined() ? first.to(at::kFloat) + second : first.to(at::kFloat);
        output.copy_(factor.defined() ? sum * factor : sum);
      },
      [&](kernels::Stream stream) {
        kernels::scaled_sum({matrix(first), matrix(second), floats_if_any(factor), matrix(output)},
                            stream);
      });
}

}  // namespace ftune::ops
