// A LoRA adapter's two products with a wide matrix Z, which is read, or made, only once:
//
//   G += Zᵀ·L    over the tokens: dB or dAᵀ           P = Z·F    over the columns: du
//
// A thread block takes a band of columns and a slice of the tokens, and goes down them. Each warp
// holds some columns of G in registers throughout, and a part of F. Thread blocks leave partial
// sums of both. Memory bandwidth is the bound, and the sums of P add to that traffic 4 · rank /
// band of a plane's: so P is made here only at low ranks, and the bands are as wide as registers
// allow.
#include "kernels/low_rank/sums.cuh"

namespace ftune::kernels::by_columns {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarp;

// The first kProducts planes have a product, and if they are made here, go to memory.
template <typename T, typename Source, int kRank, int kBand, int kProducts>
class Descent {
 public:
  // Two strips, where every card has the room.
  static constexpr int kStrips = Source::kInputs == 1 && kProducts * kRank <= kRankChunk ? 2 : 1;
  static constexpr int kRows = kStrips * kStripRows;

  using Wide = Slab<T, Source, kRows, kBand, kThreads>;
  struct Stage {
    Wide wide;
    PackTile<kRows, kRank> partners[Source::kPlanes];
  };
  // Before the ring: each warp's part of a step's products, for this step and the one before.
  using Held = float[2][kWarps][kStripRows * kRankChunk];
  static constexpr int kHeldBytes = kProducts > 0 ? sizeof(Held) : 0;

  __device__ Descent(const LowRankJob& job, int own, int band, uint4* memory)
      : job_(job),
        share_(job, own),
        band_(band),
        held_(*reinterpret_cast<Held*>(memory)),
        ring_(reinterpret_cast<Stage*>(reinterpret_cast<char*>(memory) + kHeldBytes)) {}

  __device__ void run(int first, int end, int slice) {
    for (int i = 0; i < job_.stages - 1; ++i) fetch(ring_[i], first + i, end);
    typename Wide::RowKeys keys{};
    keys.read(share_, first * kRows);
    if constexpr (kProducts > 0) read_factor();
    int slot = 0;
    int spent = job_.stages - 1;
#pragma unroll 1
    for (int step = first; step < end; ++step) {
      await_stage(job_.stages);
      ring_[slot].wide.template make<kProducts>(share_, step * kRows, left(), keys);
      keys.read(share_, (step + 1) * kRows);
      __syncthreads();
      fetch(ring_[spent], step + job_.stages - 1, end);
      add_to_gradients(ring_[slot]);
      if constexpr (kProducts > 0) {
        hold_products(ring_[slot], step);
        if (step > first) write_products(step - 1);
      }
      spent = slot;
      slot = slot + 1 < job_.stages ? slot + 1 : 0;
    }
    write_gradients(slice);
    if constexpr (kProducts > 0) {
      __syncthreads();
      write_products(end - 1);
    }
  }

 private:
  static constexpr int kChunks = kRank / kRankChunk;
  static constexpr int kWarpColumns = kBand / kWarps;
  // For products, kParts warps share the columns for each strip of each chunk of each plane.
  static constexpr int kParts = kWarps / std::max(kProducts * kChunks * kStrips, 1);
  static constexpr int kPartColumns = kBand / kParts;

  __device__ int left() const { return band_ * kBand; }
  __device__ static int warp() { return threadIdx.x / kWarp; }
  __device__ static int product() { return kProducts == 1 ? 0 : warp() / (kWarps / 2); }

  __device__ void fetch(Stage& stage, int step, int end) const {
    if (step < end) {
      stage.wide.template fetch<false>(share_, step * kRows, left());
#pragma unroll
      for (int i = 0; i < Source::kPlanes; ++i)
        stage.partners[i].template fetch<kThreads>(share_.plane(i).partner.packs, step * kRows, 0);
    }
    Ampere::end_group();
  }

  __device__ void read_factor() {
    const LowRank& plane = share_.plane(product());
    const auto& [data, row_stride, rank_stride] = plane.factor;
#pragma unroll
    for (int i = 0; i < kPartColumns / 4; ++i) {
      const int row =
          left() + warp() % kParts * kPartColumns + i / 4 * 16 + i % 2 * 8 + first_column();
      const int rank = warp() / (kParts * kStrips) % kChunks * kRankChunk + strip_row(i / 2 % 2);
      const auto* const from =
          static_cast<const std::uint16_t*>(data) + row * row_stride + rank * rank_stride;
      const bool inside = row < plane.wide.columns && rank < plane.rank;
      const std::uint32_t low = inside ? from[0] : 0;
      const std::uint32_t high = inside ? from[row_stride] : 0;
      factor_[i / 4].words[i % 4] = low | high << 16;
    }
  }

  __device__ void add_to_gradients(Stage& stage) {
#pragma unroll
    for (int i = 0; i < Source::kPlanes * kStrips; ++i) {
      const int plane = i % Source::kPlanes, row = i / Source::kPlanes * kStripRows;
      Operand<16> z[kWarpColumns / 16];
#pragma unroll
      for (int n = 0; n < kWarpColumns; n += 16)
        z[n / 16] = stage.wide.tiles[plane].template right<false>(row, warp() * kWarpColumns + n);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const Operand<16> partner =
            stage.partners[plane].template left<true>(row, chunk * kRankChunk);
#pragma unroll
        for (int n = 0; n < kWarpColumns; n += 16)
          multiply_add<T>(gradients_[plane][chunk], n, partner, z[n / 16]);
      }
    }
  }

  __device__ void hold_products(Stage& stage, int step) const {
    const int top = warp() / kParts % kStrips * kStripRows;
    Strip<kRankChunk> sums{};
#pragma unroll
    for (int k = 0; k < kPartColumns; k += 16) {
      const int column = warp() % kParts * kPartColumns + k;
      multiply_add<T>(sums, 0, stage.wide.tiles[product()].template left<false>(top, column),
                      factor_[k / 16]);
    }
    for_pairs(sums, [&](int row, int rank, float2 pair) {
      reinterpret_cast<float2&>(held_[step & 1][warp()][row * kRankChunk + rank]) = pair;
    });
  }

  __device__ void write_products(int step) const {
    constexpr unsigned kEach = kStripRows * kRankChunk;
    constexpr unsigned kAll = kProducts * kChunks * kStrips * kEach;
#pragma unroll
    for (unsigned done = 0; done < kAll; done += kThreads) {
      const unsigned i = done + threadIdx.x;
      const LowRank& plane = share_.plane(i / (kChunks * kStrips * kEach));
      const int row = step * kRows + i / kRankChunk % kRows;
      if (i >= kAll || row >= static_cast<int>(plane.wide.rows)) break;
      float sum = 0;
#pragma unroll
      for (int part = 0; part < kParts; ++part)
        sum += held_[step & 1][i / kEach * kParts + part][i % kEach];
      const unsigned rank = i / (kStrips * kEach) % kChunks * kRankChunk + i % kRankChunk;
      plane.product_partials[(band_ * plane.wide.rows + row) * kRank + rank] = sum;
    }
  }

  __device__ void write_gradients(int slice) const {
    const int width = share_.plane(0).wide.columns;
    const int first = left() + warp() * kWarpColumns;
#pragma unroll
    for (int i = 0; i < Source::kPlanes * kChunks; ++i) {
      float* const to = share_.plane(i / kChunks).gradient_partials +
                        int64_t{slice * kRank + i % kChunks * kRankChunk} * width + first;
      for_pairs(gradients_[i / kChunks][i % kChunks], [&](int rank, int column, float2 pair) {
        if (first + column < width) reinterpret_cast<float2&>(to[rank * width + column]) = pair;
      });
    }
  }

  const LowRankJob& job_;
  Share<Source> share_;
  int band_;
  Held& held_;
  Stage* ring_;
  Operand<16> factor_[kPartColumns / 16];
  Strip<kWarpColumns> gradients_[Source::kPlanes][kChunks] = {};  // Their rows are ranks.
};

template <typename T, typename Source, int kRank, int kBand, int kProducts>
__global__ void __launch_bounds__(kThreads, 1)
    low_rank_columns_kernel(const __grid_constant__ LowRankJob job) {
  if constexpr (kCompiledCapability >= Ampere::kCapability) {
    extern __shared__ __align__(128) uint4 memory[];
    using Own = Descent<T, Source, kRank, kBand, kProducts>;
    const int steps = divide_up(job.inputs[0].rows, Own::kRows);
    // This thread block has a `quota` of a list, in which each band has `length` steps.
    const Bands& bands = job.bands;
    const int slice = min(static_cast<int>(blockIdx.x) / bands.count, bands.slices);
    const int place = blockIdx.x - slice * bands.count;
    const int length = slice < bands.slices ? job.steps_each : bands.last_steps;
    const int quota = slice < bands.slices ? job.steps_each : bands.spare_steps;
    const int above = slice * job.steps_each;
    const int stop = min((place + 1) * quota, bands.count * length);
#pragma unroll 1
    for (int next = place * quota; next < stop;) {
      const int band = next / length;
      const int top = band * length;
      int own = 0;
      while (Source::kInputs == 1 && own + 1 < job.count && band >= bands.first[own + 1]) ++own;
      Own(job, own, band - bands.first[own], memory)
          .run(above + next - top, min(above + stop - top, steps), slice + place - top / quota);
      next = top + length;
      __syncthreads();
    }
  } else {
    __trap();
  }
}

template <typename Own>
int stages_for() {
  return stages_that_fit(sizeof(typename Own::Stage), Own::kHeldBytes, 1);
}

// Shares out `steps` of each band, so that all thread blocks run at once and end as soon as they
// can. Returns how many there are.
int share_out(LowRankJob& job, int steps) {
  constexpr int kFewestSteps = 2;
  constexpr int kStartingSteps = 2;  // What it costs to start on another band.
  Bands& bands = job.bands;
  const int blocks = std::min<int>(card_attribute(cudaDevAttrMultiProcessorCount), kMostBlocks);
  const int slices = std::max(blocks / bands.count, 1);
  const int spare = blocks - slices * bands.count;
  const int without_spares = std::max<int>(divide_up(steps, slices), kFewestSteps);
  for (int each = divide_up(bands.count * steps, blocks);
       spare > 0 && each + kStartingSteps < without_spares; ++each) {
    const int last = steps - slices * each;
    const int quota = divide_up(bands.count * last, spare);
    if (quota + kStartingSteps * divide_up(bands.count, spare) > each) continue;
    job.steps_each = each;
    bands.slices = slices;
    bands.last_steps = last;
    bands.spare_steps = quota;
    return slices * bands.count + divide_up(bands.count * last, quota);
  }
  job.steps_each = without_spares;
  bands.slices = divide_up(steps, without_spares);
  return bands.slices * bands.count;
}

template <typename T, typename Source, int kRank, int kBand, int kProducts>
void start(LowRankJob job, Stream stream) {
  using Own = Descent<T, Source, kRank, kBand, kProducts>;
  for (int i = 0; i < (Source::kInputs == 1 ? job.count : 1); ++i) {
    job.bands.first[i] = job.bands.count;
    job.bands.count += divide_up(job.inputs[i].columns, kBand);
  }
  const int blocks = share_out(job, divide_up(job.inputs[0].rows, Own::kRows));
  job.stages = stages_for<Own>();

  const auto kernel = low_rank_columns_kernel<T, Source, kRank, kBand, kProducts>;
  const int bytes = Own::kHeldBytes + job.stages * sizeof(typename Own::Stage);
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  kernel<<<blocks, kThreads, bytes, stream>>>(job);
  add_partials(job, {kRank, kBand}, stream);
}

int widest_window(const LowRankJob& job) {
  int64_t widest = 0;
  for (int i = 0; i < job.count; ++i)
    widest = std::max(widest, job.planes[i].partner.packs.columns);
  return widest;
}

}  // namespace

void low_rank(std::span<const LowRank> jobs, Stream stream) {
  const LowRankJob job = LowRankJob::of(jobs);
  if (jobs.front().product.data != nullptr) {
    for_type_and_rank<kRankChunk, kHighestRankForBoth>(
        job.inputs[0], widest_window(job),
        [&]<typename T, int kRank> { start<T, Stored, kRank, kWideBand, 1>(job, stream); });
  } else {
    for_type_and_rank<kRankChunk, kHighestRank>(
        job.inputs[0], widest_window(job),
        [&]<typename T, int kRank> { start<T, Stored, kRank, kNarrowBand, 0>(job, stream); });
  }
}

void gate_low_rank_backward(const GateLowRankBackward& whole, Stream stream) {
  const LowRankJob job = LowRankJob::of(whole);
  for_type_and_rank<kRankChunk, kHighestRankForBoth>(
      job.inputs[0], widest_window(job), [&]<typename T, int kRank> {
        if constexpr (kRank == kRankChunk) {
          // A narrow matrix gets more thread blocks from narrow bands.
          constexpr int kFewestBands = 4;
          if (stages_for<Descent<T, GatedBackward, kRank, kWideBand, 2>>() >= 2 &&
              job.inputs[0].columns >= kFewestBands * kWideBand)
            return start<T, GatedBackward, kRank, kWideBand, 2>(job, stream);
        }
        start<T, GatedBackward, kRank, kNarrowBand, 2>(job, stream);
      });
}

}  // namespace ftune::kernels::by_columns
