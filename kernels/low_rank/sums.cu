// The second stage of the adapters' sums: a thread adds four neighbours of each partial sum, in a
// fixed order. Most of them are still in the L2 cache, whose latency is the bound.
#include "kernels/low_rank/sums.cuh"

namespace ftune::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kBlockFloats = 4 * kThreads;
constexpr int kBlockColumns = kBlockFloats / kRankChunk;  // Of a gradient, in a chunk of ranks.

template <typename T>
__device__ void finish_product(const LowRank& plane, Partials partials, int block) {
  const int64_t first = (int64_t{block} * kThreads + threadIdx.x) * 4;
  const int64_t size = plane.wide.rows * partials.rank;
  if (plane.product.data == nullptr || first >= size) return;
  const int parts = (static_cast<int>(plane.wide.columns) - 1) / partials.part_columns + 1;
  const int own = threadIdx.x * 4;
  write_product<T>(plane, block * (kBlockFloats / partials.rank) + own / partials.rank,
                   own % partials.rank, partials.rank,
                   sum_of(plane.product_partials + first, parts, size));
}

__device__ void finish_gradient(const LowRankJob& job, Partials partials, int block) {
  const LowRank& plane = job.planes[blockIdx.y];
  const int chunks = partials.rank / kRankChunk;
  const int64_t width = plane.wide.columns;
  // A warp has 16 columns of 8 ranks, which are whole sectors in either layout.
  const int column = block / chunks * kBlockColumns + threadIdx.x / 64 * 16 + threadIdx.x % 4 * 4;
  const int place = block % chunks * kRankChunk + threadIdx.x / 4 % kRankChunk;
  const int rank = place - plane.partner.first;
  if (column >= width || rank < 0 || rank >= plane.rank) return;
  const Tall& gradient = plane.gradient;
  float* const to = static_cast<float*>(gradient.data) + column * gradient.row_stride +
                    rank * gradient.rank_stride;
  float before[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) before[i] = to[i * gradient.row_stride];
  const int slices = job.bands.takers(job.bands.first[blockIdx.y] + column / partials.part_columns);
  const float4 sums =
      sum_of(plane.gradient_partials + place * width + column, slices, partials.rank * width);
  const float four[]{sums.x, sums.y, sums.z, sums.w};
#pragma unroll
  for (int i = 0; i < 4; ++i)
    to[i * gradient.row_stride] = before[i] + plane.gradient_scale * four[i];
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    low_rank_sum_kernel(const __grid_constant__ LowRankJob job, Partials partials,
                        int gradient_blocks) {
  const int block = blockIdx.x;
  if (block < gradient_blocks) {
    finish_gradient(job, partials, block);
  } else {
    finish_product<T>(job.planes[blockIdx.y], partials, block - gradient_blocks);
  }
}

}  // namespace

void add_partials(const LowRankJob& job, Partials partials, Stream stream) {
  const LowRank& first = job.planes[0];
  int64_t widest = 0;
  for (int i = 0; i < job.count; ++i) widest = std::max(widest, job.planes[i].wide.columns);
  const int for_gradients =
      job.bands.count > 0 ? divide_up(widest, kBlockColumns) * (partials.rank / kRankChunk) : 0;
  const int for_products =
      first.product.data != nullptr ? divide_up(first.wide.rows * partials.rank, kBlockFloats) : 0;
  const auto kernel = first.wide.type == Type::bf16 ? low_rank_sum_kernel<__nv_bfloat16>
                                                    : low_rank_sum_kernel<__half>;
  kernel<<<dim3(for_gradients + for_products, job.count), kThreads, 0, stream>>>(job, partials,
                                                                                 for_gradients);
}

}  // namespace ftune::kernels
