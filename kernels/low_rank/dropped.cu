// The adapters' part of an input's gradient under dropout: Z += scale · Σ mask ⊙ (du·A).
//
// A thread block takes a band of columns, keeps that band of each A in shared memory, and goes down
// a slice of the tokens. Each warp has its own ring of 16 × 64 tiles of Z, and waits for no other.
// A's columns are shuffled so that a lane's sums are whole packs, which is how masks come. Memory
// bandwidth is the bound; with three adapters, making their masks nearly is.
#include "kernels/low_rank/slab.cuh"

namespace ftune::kernels {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kResident = 2;
constexpr int kStages = 3;
constexpr int kWarpColumns = 64;
constexpr int kBand = 2 * kWarpColumns;
constexpr int kRows = kWarps / 2 * kStripRows;
constexpr int kQuadColumns = kQuad * kPack;

using Term = DroppedTerms::Term;
using WarpTile = PackTile<kStripRows, kWarpColumns>;
using Chunk = PackTile<kRankChunk, kBand>;
constexpr int kRingBytes = kWarps * kStages * sizeof(WarpTile);
static_assert(kRingBytes + DroppedTerms::kMostChunks * sizeof(Chunk) <= Ampere::kSharedBytes);

constexpr int chunks_of(const Term& term) { return divide_up(term.left.packs.columns, kRankChunk); }

// Of a lane's sums, the one for `element` of its pack in this half of the rows and of the columns.
constexpr int sum_for(int half, int side, int element) {
  return (side * 4 + element / 2) * 4 + half * 2 + element % 2;
}

// In each four packs, word j of pack q trades places with word q of pack j. The ranks are shuffled
// too, so that a lane takes four neighbours of du.
[[maybe_unused]] __device__ void read_chunk(Chunk& chunk, const Term& term, int first) {
  Chunk::for_own<kThreads>([&](int /*i*/, int place, int pack) {
    const int rank = first + place - term.left.first;
    const int column = blockIdx.x * kBand + pack * kPack;
    const bool inside = rank >= 0 && rank < term.right.rows && column < term.right.columns;
    const uint4 own = inside ? *pack_at(term.right, rank, column) : uint4{};
    const std::uint32_t words[]{own.x, own.y, own.z, own.w};
    const int row = place / 4 * 2 + place % 2 + place / 2 % 2 * 8;
#pragma unroll
    for (int j = 0; j < 4; ++j)
      reinterpret_cast<std::uint32_t*>(&chunk.at(row, pack / 4 * 4 + j))[pack % 4] = words[j];
  });
}

// Adds one adapter's term for the tile at (top, left).
template <typename T>
__device__ void add_term(Strip<kWarpColumns>& total, const Term& term, Chunk* chunks, int top,
                         int left) {
  const Matrix& du = term.left.packs;
  const int quad_place = lane_index() % kQuad;
  int rows[2];
  std::uint64_t keys[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    rows[half] = min(top + strip_row(half), static_cast<int>(du.rows) - 1);
    keys[half] = term.mask.row_keys[rows[half]];
  }
  Strip<kWarpColumns> sums{};
#pragma unroll 2
  for (int chunk = 0; chunk < chunks_of(term); ++chunk) {
    const int rank = chunk * kRankChunk + quad_place * 4;
    const auto four = [&](int half) {
      return rank < du.columns ? *reinterpret_cast<const uint2*>(pack_at(du, rows[half], rank))
                               : uint2{};
    };
    const uint2 upper = four(0), lower = four(1);
    const Operand<16> own{{upper.x, lower.x, upper.y, lower.y}};
#pragma unroll
    for (int n = 0; n < kWarpColumns; n += 16)
      multiply_add<T>(sums, n, own, chunks[chunk].right<false>(0, left % kBand + n));
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int half = i % 2, side = i / 2;
    const Verdicts verdicts =
        term.mask.of_pack(keys[half], (left + side * kQuadColumns) / kPack + quad_place);
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      if (verdicts.keeps(j))
        total.values[sum_for(half, side, j)] += sums.values[sum_for(half, side, j)];
    }
  }
}

template <typename T>
__device__ void add_to_tile(WarpTile& tile, const Strip<kWarpColumns>& total, float scale) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int half = i % 2, side = i / 2;
    const Matrix own{&tile.at(strip_row(half), side * kQuad + lane_index() % kQuad)};
    const Pack before = load<T>(own, 0, 0);
    store<T>(own, 0, 0, make_pack([&](int j) {
               return before[j] + scale * total.values[sum_for(half, side, j)];
             }));
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, kResident)
    low_rank_dropped_kernel(const __grid_constant__ DroppedTerms job, int slice_rows) {
  if constexpr (kCompiledCapability >= Ampere::kCapability) {
    extern __shared__ __align__(128) uint4 memory[];
    const int warp = threadIdx.x / kWarp;
    WarpTile* const ring = reinterpret_cast<WarpTile*>(memory) + warp * kStages;
    auto* const chunks = reinterpret_cast<Chunk*>(reinterpret_cast<char*>(memory) + kRingBytes);
    const int left = blockIdx.x * kBand + warp % 2 * kWarpColumns;
    const int first = blockIdx.y * slice_rows + warp / 2 * kStripRows;
    const int end =
        min(static_cast<int>(blockIdx.y + 1) * slice_rows, static_cast<int>(job.wide.rows));
    const auto fetch = [&](int step) {
      const int top = first + step * kRows;
      if (top < end) ring[step % kStages].fetch<kWarp>(job.wide, top, left);
      Ampere::end_group();
    };
    for (int step = 0; step < kStages - 1; ++step) fetch(step);
    for (int i = 0, next = 0; i < job.count; ++i) {
      for (int chunk = 0; chunk < chunks_of(job.terms[i]); ++chunk)
        read_chunk(chunks[next++], job.terms[i], chunk * kRankChunk);
    }
    __syncthreads();

#pragma unroll 1
    for (int step = 0, top = first; top < end; ++step, top += kRows) {
      fetch(step + kStages - 1);  // A lane overwrites only the packs that it has written out.
      Strip<kWarpColumns> total{};
#pragma unroll 1
      for (int i = 0, next = 0; i < job.count; next += chunks_of(job.terms[i++]))
        add_term<T>(total, job.terms[i], chunks + next, top, left);
      WarpTile& tile = ring[step % kStages];
      Ampere::await_groups<kStages - 1>();
      __syncwarp();
      add_to_tile<T>(tile, total, job.scale);
      __syncwarp();
      WarpTile::for_own<kWarp>([&](int /*i*/, int row, int pack) {
        const int column = left + pack * kPack;
        if (top + row < end && column < job.wide.columns)
          *pack_at(job.wide, top + row, column) = tile.at(row, pack);
      });
      __syncwarp();
    }
  } else {
    __trap();
  }
}

}  // namespace

void add_dropped(const DroppedTerms& job, Stream stream) {
  int bytes = kRingBytes;
  for (int i = 0; i < job.count; ++i) bytes += chunks_of(job.terms[i]) * sizeof(Chunk);
  const int bands = divide_up(job.wide.columns, kBand);
  const int slices =
      std::max(kResident * card_attribute(cudaDevAttrMultiProcessorCount) / bands, 1);
  const int slice_rows = divide_up(job.wide.rows, int64_t{slices} * kRows) * kRows;
  const auto kernel = job.wide.type == Type::bf16 ? low_rank_dropped_kernel<__nv_bfloat16>
                                                  : low_rank_dropped_kernel<__half>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  kernel<<<dim3(bands, divide_up(job.wide.rows, slice_rows)), kThreads, bytes, stream>>>(
      job, slice_rows);
  check_launch("low_rank");
}

}  // namespace ftune::kernels
