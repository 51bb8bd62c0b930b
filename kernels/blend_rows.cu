// Adds to each row a weighted sum of a few rows of a table, in fp32.
//
// A thread takes a pack. Neighbouring rows read the same rows of the table, which the cache holds,
// so the bound is memory bandwidth for the input and the output.
#include "kernels/blend_rows.hpp"
#include "kernels/device.cuh"

namespace ftune::kernels {
namespace {

constexpr int kThreads = 128;

template <typename T>
__global__ void __launch_bounds__(kThreads) blend_rows_kernel(const BlendRows job) {
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kPack;
  const int64_t row = first / job.output.columns;
  const int64_t column = first % job.output.columns;
  if (row >= job.output.rows) return;
  Pack sum = load<T>(job.input, row, column);
  for (int term = 0; term < job.terms; ++term) {
    const int64_t place = term * job.output.rows + row;
    const float weight = job.weights[place];
    const Pack x = load<T>(job.table, job.indices[place], column);
    sum = make_pack([&](int i) { return sum[i] + weight * x[i]; });
  }
  store<T>(job.output, row, column, sum);
}

}  // namespace

void blend_rows(const BlendRows& job, Stream stream) {
  const int64_t blocks = divide_up(job.output.rows * job.output.columns, int64_t{kPack} * kThreads);
  launch("blend_rows", job.output.type,
         [&]<typename T> { blend_rows_kernel<T><<<blocks, kThreads, 0, stream>>>(job); });
}

}  // namespace ftune::kernels
