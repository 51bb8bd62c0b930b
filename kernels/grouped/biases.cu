// The backward pass of a grouped product's biases. Each kernel reads its rows once, so memory
// bandwidth is the bound.
#include "kernels/grouped/tiles.cuh"

namespace ftune::kernels {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;

// A thread block takes a run and 32 columns, and each warp every eighth row of those.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    run_sums_kernel(const Runs runs, const Matrix rows, const Matrix sums) {
  __shared__ float by_warp[kWarps][kWarp];
  const Rows own = rows_of_run(runs, blockIdx.y);
  const int warp = threadIdx.x / kWarp;
  const int column = blockIdx.x * kWarp + lane_index();
  float sum = 0;
#pragma unroll 8
  for (int row = warp; row < own.count; row += kWarps) {
    if (column < rows.columns)
      sum += static_cast<float>(*element<T>(rows, own.first + row, column));
  }
  by_warp[warp][lane_index()] = sum;
  __syncthreads();
  if (warp > 0 || column >= rows.columns) return;
  for (int other = 1; other < kWarps; ++other) sum += by_warp[other][lane_index()];
  *element<float>(sums, blockIdx.y, column) += sum;
}

// A warp takes a row.
template <typename T>
__global__ void __launch_bounds__(kThreads) run_dots_kernel(const RunDots job) {
  const int row = blockIdx.x * kWarps + threadIdx.x / kWarp;
  int ended = 0;
  for (int run = lane_index(); run < job.runs.count; run += kWarp)
    ended += job.runs.ends[run] <= row ? 1 : 0;
  const int run = lane_sum(ended);
  if (run == job.runs.count) return;
  float sum = 0;
  for (int column = lane_index() * kPack; column < job.rows.columns; column += kWarp * kPack)
    sum += dot(load<T>(job.rows, row, column), load<T>(job.biases, run, column));
  sum = lane_sum(sum);
  if (lane_index() == 0) job.dots[row] += sum;
}

}  // namespace

void add_run_sums(const Runs& runs, const Matrix& rows, const Matrix& sums, Stream stream) {
  const dim3 blocks(divide_up(rows.columns, kWarp), runs.count);
  launch("run_sums", rows.type, [&]<typename T> {
    run_sums_kernel<T><<<blocks, kThreads, 0, stream>>>(runs, rows, sums);
  });
}

void add_run_dots(const RunDots& job, Stream stream) {
  const int64_t blocks = divide_up(job.rows.rows, kWarps);
  launch("run_dots", job.rows.type,
         [&]<typename T> { run_dots_kernel<T><<<blocks, kThreads, 0, stream>>>(job); });
}

}  // namespace ftune::kernels
