// Tokens' copies, on their way to the experts and back.
//
// A thread block takes a token, and goes through its copies in the order in which they were chosen,
// so a sum depends on no other token. Memory bandwidth is the bound.
#include "kernels/device.cuh"
#include "kernels/route.hpp"

namespace ftune::kernels {
namespace {

constexpr int kThreads = 128;

// Calls `visit(row, weight)` for each copy of the thread block's token.
template <typename Visit>
__device__ void for_copies(const Copies& job, Visit visit) {
  const int64_t first = blockIdx.x * job.taken.routing.chosen;
#pragma unroll 4
  for (int64_t copy = first; copy < first + job.taken.routing.chosen; ++copy) {
    visit(__ldg(job.taken.rows + copy), job.weighted ? __ldg(job.taken.weights + copy) : 1);
  }
}

__device__ int64_t own_column() { return int64_t{kPack} * (blockIdx.y * kThreads + threadIdx.x); }

template <typename T>
__global__ void __launch_bounds__(kThreads) spread_kernel(const Copies job) {
  const int64_t column = own_column();
  if (column >= job.by_token.columns) return;
  const Pack x = load<T>(job.by_token, blockIdx.x, column);
  for_copies(job, [&](int64_t row, float weight) {
    store<T>(job.by_row, row, column, make_pack([&](int i) { return weight * x[i]; }));
  });
}

template <typename Wide, typename T>
__global__ void __launch_bounds__(kThreads) combine_kernel(const Copies job) {
  const int64_t column = own_column();
  if (column >= job.by_token.columns) return;
  Pack sum{};
  for_copies(job, [&](int64_t row, float weight) {
    const Pack x = load<T>(job.by_row, row, column);
    sum = make_pack([&](int i) { return sum[i] + weight * x[i]; });
  });
  store<Wide>(job.by_token, blockIdx.x, column,
              make_pack([&](int i) { return job.scale * sum[i]; }));
}

// A warp takes a row.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    row_dots_kernel(const Matrix left, const Matrix right, float* dots) {
  const int64_t row = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarp;
  if (row >= left.rows) return;
  float sum = 0;
  for (int64_t column = threadIdx.x % kWarp * kPack; column < left.columns;
       column += kWarp * kPack) {
    sum += dot(load<T>(left, row, column), load<T>(right, row, column));
  }
  sum = lane_sum(sum);
  if (threadIdx.x % kWarp == 0) dots[row] = sum;
}

dim3 blocks_for(const Copies& job) {
  return dim3(job.by_token.rows, divide_up(job.by_token.columns, kThreads * kPack));
}

}  // namespace

void spread(const Copies& job, Stream stream) {
  launch("spread", job.by_row.type,
         [&]<typename T> { spread_kernel<T><<<blocks_for(job), kThreads, 0, stream>>>(job); });
}

void combine(const Copies& job, Stream stream) {
  launch("combine", job.by_token.type, job.by_row.type, [&]<typename Wide, typename T> {
    combine_kernel<Wide, T><<<blocks_for(job), kThreads, 0, stream>>>(job);
  });
}

void row_dots(const Matrix& left, const Matrix& right, float* dots, Stream stream) {
  const int64_t blocks = divide_up(left.rows, kThreads / kWarp);
  launch("row_dots", left.type, [&]<typename T> {
    row_dots_kernel<T><<<blocks, kThreads, 0, stream>>>(left, right, dots);
  });
}

}  // namespace ftune::kernels
