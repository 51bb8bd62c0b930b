// Picking rows from a table, as an embedding does, and its backward pass; and copying and adding
// rows.
//
// Gathering, a thread block takes a row. Adding back, an index can occur many times, and the order
// of its additions must not vary. So each warp owns the table's rows in one residue class and a
// strip of their columns, reads through all the indices, and adds the rows that are its own as they
// come. That needs no sort and no atomics. The latency of the commonest index's additions is the
// bound.
#include <algorithm>

#include "kernels/mixed.cuh"
#include "kernels/rows.hpp"

namespace ftune::kernels {
namespace {

constexpr int kThreads = 128;
constexpr int kClasses = 256;

template <typename T>
__global__ void __launch_bounds__(kThreads) gather_rows_kernel(const IndexedRows job) {
  const int64_t row = blockIdx.x;
  for (int64_t column = int64_t{kPack} * threadIdx.x; column < job.listed.columns;
       column += int64_t{kPack} * kThreads) {
    const Pack x = load<T>(job.table, job.indices[row], column);
    store<T>(job.listed, row, column, make_pack([&](int i) { return job.scale * x[i]; }));
  }
}

template <typename T, typename Sum>
__global__ void __launch_bounds__(kWarp) add_rows_kernel(const IndexedRows job) {
  const int64_t column = int64_t{kPack} * (blockIdx.y * kWarp + threadIdx.x);
  for (int64_t first = 0; first < job.listed.rows; first += kWarp) {
    const int64_t seen = first + threadIdx.x;
    const bool is_own = seen < job.listed.rows && job.indices[seen] % kClasses == blockIdx.x;
    for (unsigned own = __ballot_sync(kAllLanes, is_own); own != 0; own &= own - 1) {
      const int64_t row = first + __ffs(static_cast<int>(own)) - 1;
      if (column >= job.listed.columns) continue;
      const Pack x = load<T>(job.listed, row, column);
      const Pack sum = load<Sum>(job.table, job.indices[row], column);
      store<Sum>(job.table, job.indices[row], column,
                 make_pack([&](int i) { return sum[i] + job.scale * x[i]; }));
    }
  }
}

// A thread takes a pack.
template <typename Wide, typename T>
__global__ void __launch_bounds__(kThreads) copy_rows_kernel(const Copy job) {
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kPack;
  const int64_t row = first / job.to.columns;
  const int64_t column = first % job.to.columns;
  if (row < job.to.rows) store<T>(job.to, row, column, load<Wide>(job.from, row, column));
}

// A thread takes a square, a pack a side. Neighbours write the same rows.
__global__ void __launch_bounds__(kThreads) transpose_kernel(const Copy job) {
  using Element = std::uint16_t;
  const int64_t row = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * kPack;
  const int64_t column = (int64_t{blockIdx.y} * blockDim.y + threadIdx.y) * kPack;
  if (row >= job.from.rows || column >= job.from.columns) return;
  StoredPack<Element> square[kPack];
#pragma unroll
  for (int i = 0; i < kPack; ++i)
    copy_pack<Element>(&square[i], element<Element>(job.from, row + i, column));
#pragma unroll
  for (int j = 0; j < kPack; ++j) {
    StoredPack<Element> across;
#pragma unroll
    for (int i = 0; i < kPack; ++i) across.values[i] = square[i].values[j];
    copy_pack<Element>(element<Element>(job.to, column + j, row), &across);
  }
}

template <typename Wide, typename T>
__global__ void __launch_bounds__(kThreads) scaled_sum_kernel(const ScaledSum job) {
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kPack;
  const int64_t row = first / job.output.columns;
  const int64_t column = first % job.output.columns;
  if (row >= job.output.rows) return;
  const Pack a = load_either<Wide, T>(job.first, row, column);
  const Pack b =
      job.second.data != nullptr ? load_either<Wide, T>(job.second, row, column) : Pack{};
  const float factor = job.factor != nullptr ? *job.factor : 1;
  store_either<Wide, T>(job.output, row, column,
                        make_pack([&](int i) { return (a[i] + b[i]) * factor; }));
}

}  // namespace

void gather_rows(const IndexedRows& job, Stream stream) {
  launch("gather_rows", job.listed.type,
         [&]<typename T> { gather_rows_kernel<T><<<job.listed.rows, kThreads, 0, stream>>>(job); });
}

void add_rows(const IndexedRows& job, Stream stream) {
  const dim3 blocks(kClasses, divide_up(job.listed.columns, int64_t{kPack} * kWarp));
  launch("add_rows", job.listed.type, [&]<typename T> {
    const auto kernel =
        job.table.type == Type::fp32 ? add_rows_kernel<T, float> : add_rows_kernel<T, T>;
    kernel<<<blocks, kWarp, 0, stream>>>(job);
  });
}

void copy_rows(const Copy& job, Stream stream) {
  const int64_t blocks = divide_up(job.to.rows * job.to.columns, int64_t{kPack} * kThreads);
  launch("copy_rows", job.from.type, job.to.type, [&]<typename Wide, typename T> {
    copy_rows_kernel<Wide, T><<<blocks, kThreads, 0, stream>>>(job);
  });
}

void transpose(const Copy& job, Stream stream) {
  const dim3 threads(8, kThreads / 8);
  const dim3 blocks(divide_up(job.from.rows, kPack * threads.x),
                    divide_up(job.from.columns, kPack * threads.y));
  transpose_kernel<<<blocks, threads, 0, stream>>>(job);
  check_launch("transpose");
}

void scaled_sum(const ScaledSum& job, Stream stream) {
  const int64_t blocks = divide_up(job.output.rows * job.output.columns, int64_t{kPack} * kThreads);
  const Type second = job.second.data != nullptr ? job.second.type : job.first.type;
  const std::pair<Type, Type> types = std::minmax({job.first.type, second, job.output.type});
  launch("scaled_sum", types.first, types.second, [&]<typename Wide, typename T> {
    scaled_sum_kernel<Wide, T><<<blocks, kThreads, 0, stream>>>(job);
  });
}

}  // namespace ftune::kernels
