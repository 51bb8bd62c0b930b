// The partial sums of a skinny product, on mma.sync.
//
// A thread block streams its share of the steps through a ring in shared memory, across the ends of
// tiles. Each warp sums a strip of a tile's outputs, for all rows of the chunk. Two thread blocks
// share an SM, so that one multiplies while the other copies.
#include <algorithm>

#include "kernels/skinny/formats.cuh"

namespace ftune::kernels::skinny {
namespace {

constexpr int kBlocksEachSm = 2;

template <typename Card, typename Stage>
constexpr int kStages =
    Card::kStages == 1
        ? 1
        : std::max<int>(2, (Card::kSharedBytes / kBlocksEachSm - (2 << 10)) / sizeof(Stage));

// A thread's part in filling the ring.
template <typename Card, typename Format>
class Producer {
 public:
  __device__ explicit Producer(const Share& share)
      : share_(share),
        tile_(share.first / share.term.steps),
        step_(share.first % share.term.steps),
        left_(share.end - share.first) {
    start_tile();
  }

  __device__ static bool fetches_weights() { return threadIdx.x < kFetchers; }

  // Even past the last step it makes a group of copies, so that they can be counted.
  template <typename Stage>
  __device__ void fetch(Stage& stage) {
    if (left_ > 0) {
      if (fetches_weights()) {
        fetcher_.template fetch<Card>(stage, step_);
      } else {
        stage.inputs.template fetch<Card>(fetcher_.source, step_);
      }
      if (--left_ > 0 && ++step_ == share_.term.steps) {
        step_ = 0;
        ++tile_;
        start_tile();
      }
    }
    Card::end_group();
  }

 private:
  __device__ void start_tile() {
    const Term& term = share_.term;
    const Tile tile(share_.work, term, tile_);
    if (fetches_weights()) {
      fetcher_.start(share_.work, term, tile);
    } else {
      fetcher_.source = {row_of<char>(term.input, 0, tile.chunk.first), term.input.stride,
                         tile.chunk.rows, share_.work.inputs * Format::kInputBytes};
    }
  }

  const Share& share_;
  int tile_;
  int step_;
  int left_;
  typename Format::Fetcher fetcher_;  // For the input, only its source counts.
};

template <typename Card, typename Format, int kRows, typename Stage>
__device__ void add_step(Strip<kRows>& sums, const Format& format, const Stage& stage, int step) {
  const int first = threadIdx.x / kWarp * kStripRows;
  const typename Format::Row halves[] = {format.weights(stage, first + strip_row(0), step),
                                         format.weights(stage, first + strip_row(1), step)};
#pragma unroll
  for (int slice = 0; slice < Format::kColumns / (kQuad * kPack); ++slice) {
    const uint4 upper = halves[0].slice(slice);
    const uint4 lower = halves[1].slice(slice);
    const std::uint32_t left[] = {upper.x, lower.x, upper.y, lower.y,
                                  upper.z, lower.z, upper.w, lower.w};
#pragma unroll
    for (int eight = 0; eight < kRows / kEight; ++eight) {
      const uint4 input = Format::input(stage, strip_row(eight), slice);
      const std::uint32_t right[] = {input.x, input.y, input.z, input.w};
      Card::template multiply_add<typename Format::Number>(sums.values + 4 * eight, left, right);
      Card::template multiply_add<typename Format::Number>(sums.values + 4 * eight, left + 4,
                                                           right + 2);
    }
  }
}

template <typename Card, typename Format, int kRows>
__device__ void take(const Share& share) {
  using Stage = typename Format::template Stage<kRows>;
  constexpr int kSlots = kStages<Card, Stage>;
  extern __shared__ uint4 shared[];
  auto* const ring = reinterpret_cast<Stage*>(shared);
  if (share.first >= share.end) return;

  Producer<Card, Format> producer(share);
  if (!producer.fetches_weights()) await_earlier_kernels();
#pragma unroll 1
  for (int slot = 0; slot + 1 < kSlots; ++slot) producer.fetch(ring[slot]);
  await_earlier_kernels();

  Format format;
  int slot = 0;
  share.for_tiles([&](const Tile& tile, int step, int end) {
    format.start(share.work, share.term, tile);
    Strip<kRows> sums{};
    for (; step < end; ++step, slot = (slot + 1) % kSlots) {
      Card::template await_groups<kSlots - 2>();
      __syncthreads();
      producer.fetch(ring[(slot + kSlots - 1) % kSlots]);
      if constexpr (kSlots == 1) __syncthreads();
      if (threadIdx.x / kWarp * kStripRows < tile.outputs)
        add_step<Card>(sums, format, ring[slot], step);
    }
    if constexpr (std::is_same_v<Format, InFp8>)
      sums.update([](float sum, int /*i*/) { return sum * (kWidening * kWidening); });
    share.write(tile, sums);
  });
}

template <typename Card, typename T, typename Format, int kRows>
__global__ void __launch_bounds__(kThreads, kBlocksEachSm)
    skinny_product_kernel(const __grid_constant__ Work work) {
  if constexpr (kCompiledCapability >= Card::kCapability) {
    work.begin();
    const int block = blockIdx.x;
    if (block < work.adapter.blocks) {
      take<Card, Dense<T>, kRows>({work, work.adapter, block});
    } else {
      take<Card, Format, kRows>({work, work.base, block - work.adapter.blocks});
    }
  } else {
    __trap();
  }
}

template <typename Card, typename Format, int kRows>
constexpr int ring_bytes() {
  using Stage = typename Format::template Stage<kRows>;
  return kStages<Card, Stage> * sizeof(Stage);
}

}  // namespace

void multiply(const SkinnyMatmul& job, Work& work, int capability, Stream stream) {
  const unsigned blocks = deal(job, work, kBlocksEachSm);
  on_card(job.input.type, capability, [&]<typename Card, typename T> {
    for_shape(job, work, [&]<WeightFormat kFormat, int kRows> {
      using Packed = std::conditional_t<kFormat == WeightFormat::fp8, InFp8, InFourBits<T>>;
      using Format = std::conditional_t<kFormat == WeightFormat::dense, Dense<T>, Packed>;
      static_assert(Format::kColumns == step_columns(kFormat));
      const int bytes =
          std::max(ring_bytes<Card, Format, kRows>(), ring_bytes<Card, Dense<T>, kRows>());
      const auto kernel = skinny_product_kernel<Card, T, Format, kRows>;
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
      start_overlapping(kernel, {blocks, kThreads, bytes}, stream, work);
    });
  });
}

}  // namespace ftune::kernels::skinny
