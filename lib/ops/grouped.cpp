#include "ops/grouped.hpp"

#include <functional>
#include <utility>

#include "kernels/grouped.hpp"
#include "ops/cpu_matmul.hpp"
#include "ops/dispatch.hpp"

namespace ftune::ops {
namespace {

// Gives `visit` the number, counted from `runs.first`, and the rows of each run that has any.
void for_each_run(const Tensor& ends, Tile runs,
                  const std::function<void(std::int64_t, Tile)>& visit) {
  const Tensor on_host = ends.cpu();
  const auto* end = on_host.const_data_ptr<std::int64_t>();
  for (std::int64_t run = runs.first; run < runs.first + runs.rows; ++run) {
    const std::int64_t first = run == 0 ? 0 : end[run - 1];
    if (end[run] > first) visit(run - runs.first, {first, end[run] - first});
  }
}

bool kernel_fits(const Tensor& rows) {
  return !rows.defined() || (has_grouped_kernels(rows.options(), rows.size(1)) && packable({rows}));
}

kernels::Runs for_kernel(const Tensor& ends, Tile runs) {
  return {ends.const_data_ptr<std::int64_t>(), static_cast<int>(runs.first),
          static_cast<int>(runs.rows)};
}

kernels::GroupedMatmul::Term for_kernel(const GroupedTerm& term, bool transposed) {
  if (!term.left.defined()) return {};
  const Tensor stored = transposed ? term.right.mT() : term.right;
  return {matrix(term.left), matrix(stored.view({-1, stored.size(2)}))};
}

}  // namespace

bool has_grouped_kernels(const at::TensorOptions& options, std::int64_t width) {
  return options.dtype() != at::kFloat && width % kernels::kPack == 0;
}

void grouped_matmul(const Tensor& output, const Tensor& ends, const GroupedProduct& product) {
  const GroupedTerm& term = product.term;
  const GroupedTerm& added = product.added;
  const Tile runs{product.first, term.right.size(0)};
  for (const GroupedTerm& each : {term, added}) {
    if (!each.left.defined()) continue;
    expect_shape(each.left, {output.size(0), each.right.size(1)});
    expect_shape(each.right, {runs.rows, each.left.size(1), output.size(1)});
  }
  if (product.biases.defined()) expect_shape(product.biases, {runs.rows, output.size(1)});
  dispatch(
      "grouped_matmul", output,
      {kernel_fits(output) && kernel_fits(term.left) && kernel_fits(added.left), 0},
      [&] {
        for_each_run(ends, runs, [&](std::int64_t run, Tile rows) {
          plain_matmul(rows.of(output), rows.of(term.left), term.right[run], {product.scale});
          if (added.left.defined())
            plain_matmul(rows.of(output), rows.of(added.left), added.right[run],
                         {product.scale, 1});
          if (product.biases.defined()) rows.of(output).add_(product.biases[run], product.scale);
        });
      },
      [&](kernels::Stream stream) {
        const bool transposed = term.right.stride(2) != 1;
        kernels::grouped_matmul(
            {.runs = for_kernel(ends, runs),
             .terms = {for_kernel(term, transposed), for_kernel(added, transposed)},
             .transposed = transposed,
             .scale = static_cast<float>(product.scale),
             .biases = matrix(product.biases),
             .output = matrix(output)},
            compute_capability(output.device()), stream);
      });
}

void add_grouped_outer(const Tensor& sums, const Tensor& ends, const Tensor& by_output,
                       const Tensor& by_input) {
  const Tile runs{0, ends.size(0)};
  const Tensor left = by_output.narrow(1, 0, sums.size(1));
  const Tensor right = by_input.narrow(1, 0, sums.size(2));
  expect_shape(sums, {runs.rows, left.size(1), right.size(1)});
  expect_shape(right, {left.size(0), sums.size(2)});
  const std::int64_t widened =
      left.scalar_type() == at::kFloat ? 0 : fp32_copies(1, left) + fp32_copies(1, right);
  dispatch(
      "grouped_outer", sums,
      {kernel_fits(by_output) && kernel_fits(by_input), widened + fp32_copies(1, sums[0])},
      [&] {
        const Tensor outer = sums.new_empty(sums.sizes().slice(1), at::kFloat);
        for_each_run(ends, runs, [&](std::int64_t run, Tile rows) {
          plain_matmul(outer, rows.of(left).to(at::kFloat).t(), rows.of(right).to(at::kFloat));
          sums[run].add_(outer);
        });
      },
      [&](kernels::Stream stream) {
        kernels::GroupedOuter job{.runs = for_kernel(ends, runs),
                                  .left = matrix(left),
                                  .right = matrix(right),
                                  .sums = sums.data_ptr<float>(),
                                  .strides = {sums.stride(0), sums.stride(1), sums.stride(2)}};
        if (job.left.columns < job.right.columns) {
          std::swap(job.left, job.right);
          std::swap(job.strides[1], job.strides[2]);
        }
        kernels::add_grouped_outer(job, compute_capability(sums.device()), stream);
      });
}

void add_run_sums(const Tensor& sums, const Tensor& ends, const Tensor& rows) {
  const Tile runs{0, ends.size(0)};
  expect_shape(sums, {runs.rows, rows.size(1)});
  dispatch(
      "run_sums", sums, kAllInputs,
      [&] {
        for_each_run(ends, runs, [&](std::int64_t run, Tile own) {
          sums[run].add_(own.of(rows).sum(0, /*keepdim=*/false, at::kFloat));
        });
      },
      [&](kernels::Stream stream) {
        kernels::add_run_sums(for_kernel(ends, runs), matrix(rows), matrix(sums), stream);
      });
}

void add_run_dots(const Tensor& dots, const Tensor& ends, const Tensor& rows,
                  const Tensor& biases) {
  const Tile runs{0, ends.size(0)};
  expect_shape(biases, {runs.rows, rows.size(1)});
  expect_shape(dots, {rows.size(0), 1});
  dispatch(
      "run_dots", dots, {packable({rows, biases}), fp32_copies(2, rows) + fp32_copies(1, biases)},
      [&] {
        for_each_run(ends, runs, [&](std::int64_t run, Tile own) {
          own.of(dots).add_((own.of(rows).to(at::kFloat) * biases[run]).sum(1, /*keepdim=*/true));
        });
      },
      [&](kernels::Stream stream) {
        kernels::add_run_dots(
            {for_kernel(ends, runs), matrix(rows), matrix(biases), dots.data_ptr<float>()}, stream);
      });
}

}  // namespace ftune::ops
