// Writes a prompt's keys and values to their slots. A thread takes an element of each.
#include "kernels/device.cuh"
#include "kernels/kv_cache.hpp"

namespace ftune::kernels {
namespace {

constexpr int kThreads = 128;

template <typename T>
__global__ void store_kernel(const StoreInKvCache job) {
  const PagedKv& paged = job.paged;
  const int64_t row = blockIdx.x;
  const int64_t column = int64_t{blockIdx.y} * kThreads + threadIdx.x;
  if (column >= job.keys.columns) return;
  const int64_t slot = paged.slot_of(row);
  *element<T>(paged.keys, slot, column) = *element<T>(job.keys, row, column);
  *element<T>(paged.values, slot, column) = *element<T>(job.values, row, column);
}

}  // namespace

void store_in_kv_cache(const StoreInKvCache& job, Stream stream) {
  const dim3 blocks(job.keys.rows, divide_up(job.keys.columns, kThreads));
  launch("store_in_kv_cache", job.keys.type,
         [&]<typename T> { store_kernel<T><<<blocks, kThreads, 0, stream>>>(job); });
}

}  // namespace ftune::kernels
