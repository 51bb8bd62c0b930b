// A LoRA adapter's product P = Z·F with a wide matrix Z, which is read, or made, only once.
//
// A thread block takes some tokens and goes along their rows, with P in registers, while each
// slab's part of F comes from the L2 cache. Warps share out the tokens, the ranks and the
// slab's columns. Where there are too few tokens to fill the card evenly, the rows
// are split, and leave partial sums. Memory bandwidth is the bound.
#include "kernels/low_rank/sums.cuh"

namespace ftune::kernels::by_rows {
namespace {

template <typename T, typename Source, int kRank>
class Walk {
  // The backward pass has the B of the gate and of up, and the forward pass has one Aᵀ.
  static constexpr bool kBackward = Source::kPlanes > 1;
  static constexpr int kProducts = kBackward ? 2 : 1;

 public:
  // More tokens at a time need less of F for each.
  static constexpr int kResident = kRank <= 32 ? 2 : 1;
  static constexpr int kThreads = 512 / kResident;
  static constexpr int kRows = 64 / kResident;
  static constexpr int kColumns = kRank <= 32 ? 256 : 8192 / std::min(kRank * kProducts, 128);

  // A warp's share is no smaller, or reading its operands from shared memory would be the bound.
  static constexpr int kWarpRows = 2 * kStripRows;
  static constexpr int kWarpRanks = std::max(std::min(kRank, 32), kRank* kProducts / 4);
  static constexpr int kRowGroups = kRows / kWarpRows;
  static constexpr int kRankGroups = kRank / kWarpRanks;
  static constexpr int kParts = kThreads / kWarp / (kRowGroups * kRankGroups * kProducts);

  using Wide = Slab<T, Source, kRows, kColumns, kThreads>;
  struct Stage {
    Wide wide;
    std::conditional_t<kBackward, PackTile<kColumns, kRank>, PackTile<kRank, kColumns>>
        factors[kProducts];
  };
  // At the end, the warps' sums meet where the ring was. The padding spreads rows over banks.
  static constexpr int kHeldStride = kRank + 8;
  using Held = float[kProducts][kParts][kRows][kHeldStride];

  __device__ Walk(const LowRankJob& job, Stage* ring)
      : job_(job), share_(job, Source::kInputs == 1 ? blockIdx.x : 0), ring_(ring) {}

  __device__ void run() {
    const int first = blockIdx.z * job_.steps_each;
    const int end =
        min(first + job_.steps_each, static_cast<int>(divide_up(job_.inputs[0].columns, kColumns)));
    for (int i = 0; i < job_.stages - 1; ++i) fetch(ring_[i], first + i, end);
    typename Wide::RowKeys keys{};
    keys.read(share_, top());
    int slot = 0;
    int spent = job_.stages - 1;
#pragma unroll 1
    for (int step = first; step < end; ++step) {
      await_stage(job_.stages);
      ring_[slot].wide.template make<Source::kPlanes>(share_, top(), step * kColumns, keys);
      __syncthreads();
      fetch(ring_[spent], step + job_.stages - 1, end);
      multiply(ring_[slot]);
      spent = slot;
      slot = slot + 1 < job_.stages ? slot + 1 : 0;
    }
    __syncthreads();
    write();
  }

 private:
  __device__ static int top() { return blockIdx.y * kRows; }

  // This warp's share.
  __device__ static int warp() { return threadIdx.x / kWarp; }
  __device__ static int first_row() { return warp() % kRowGroups * kWarpRows; }
  __device__ static int first_rank() { return warp() / kRowGroups % kRankGroups * kWarpRanks; }
  __device__ static int product() { return warp() / (kRowGroups * kRankGroups) % kProducts; }
  __device__ static int part() { return warp() / (kRowGroups * kRankGroups * kProducts); }

  __device__ void fetch(Stage& stage, int step, int end) const {
    if (step < end) {
      const int left = step * kColumns;
      stage.wide.template fetch<true>(share_, top(), left);
#pragma unroll
      for (int i = 0; i < kProducts; ++i) {
        const LowRank& plane = share_.plane(i);
        const auto& [data, row_stride, rank_stride] = plane.factor;
        const int64_t width = plane.wide.columns;
        if constexpr (kBackward) {
          stage.factors[i].template fetch<kThreads>({data, {}, width, plane.rank, row_stride}, left,
                                                    0);
        } else {
          stage.factors[i].template fetch<kThreads>({data, {}, plane.rank, width, rank_stride}, 0,
                                                    left);
        }
      }
    }
    Ampere::end_group();
  }

  __device__ void multiply(Stage& stage) {
    auto& wide = stage.wide.tiles[product()];
    auto& factor = stage.factors[product()];
#pragma unroll
    for (int k = 0; k < kColumns / kParts; k += 16) {
      const int column = part() * (kColumns / kParts) + k;
      const Operand<16> upper = wide.template left<false>(first_row(), column);
      const Operand<16> lower = wide.template left<false>(first_row() + kStripRows, column);
#pragma unroll
      for (int n = 0; n < kWarpRanks; n += 16) {
        const int rank = first_rank() + n;
        const Operand<16> right = kBackward ? factor.template right<false>(column, rank)
                                            : factor.template right<true>(rank, column);
        multiply_add<T>(sums_[0], n, upper, right);
        multiply_add<T>(sums_[1], n, lower, right);
      }
    }
  }

  __device__ void write() const {
    Held& held = *reinterpret_cast<Held*>(ring_);
#pragma unroll
    for (int strip = 0; strip < 2; ++strip) {
      auto* const own = held[product()][part()] + first_row() + strip * kStripRows;
      for_pairs(sums_[strip], [&](int row, int rank, float2 pair) {
        reinterpret_cast<float2&>(own[row][first_rank() + rank]) = pair;
      });
    }
    __syncthreads();
    for (int i = 4 * threadIdx.x; i < kProducts * kRows * kRank; i += 4 * kThreads) {
      const int index = i / (kRows * kRank), row = i / kRank % kRows, rank = i % kRank;
      const LowRank& plane = share_.plane(index);
      if (top() + row >= plane.wide.rows) continue;
      const float4 sums = sum_of(&held[index][0][row][rank], kParts, kRows * kHeldStride);
      if (gridDim.z == 1) {
        write_product<T>(plane, top() + row, rank, kRank, sums);
      } else {
        const int64_t partial_row = blockIdx.z * plane.wide.rows + top() + row;
        reinterpret_cast<float4&>(plane.product_partials[partial_row * kRank + rank]) = sums;
      }
    }
  }

  const LowRankJob& job_;
  Share<Source> share_;
  Stage* ring_;
  Strip<kWarpRanks> sums_[2] = {};
};

template <typename T, typename Source, int kRank, typename Own = Walk<T, Source, kRank>>
__global__ void __launch_bounds__(Own::kThreads, Own::kResident)
    low_rank_rows_kernel(const __grid_constant__ LowRankJob job) {
  if constexpr (kCompiledCapability >= Ampere::kCapability) {
    extern __shared__ __align__(128) uint4 ring[];
    Own(job, reinterpret_cast<typename Own::Stage*>(ring)).run();
  } else {
    __trap();
  }
}

// The split that ends soonest, counted in steps. A last wave of few thread blocks has the memory to
// itself, which makes it up to twice as fast.
int steps_for_each(int steps, int blocks, int at_once, int most_splits) {
  constexpr int kStartingSteps = 3;
  constexpr int kSummingSteps = 4;
  const auto cost = [&](int splits) {
    const int rest = blocks * splits % at_once;
    const int charged = blocks * splits + (rest > 0 ? std::max(at_once / 2 - rest, 0) : 0);
    return charged * (divide_up(steps, splits) + kStartingSteps) +
           (splits > 1 ? at_once * kSummingSteps : 0);
  };
  int best = 1;
  for (int splits = 2; splits <= most_splits; ++splits) {
    if (cost(splits) < cost(best)) best = splits;
  }
  return divide_up(steps, best);
}

template <typename Source, int kLowest = kRankChunk>
bool start(LowRankJob job, Stream stream) {
  const Matrix& wide = job.inputs[0];
  int rank = 0;
  for (int i = 0; i < job.count; ++i) {
    if (job.planes[i].product.data != nullptr) rank = std::max(rank, job.planes[i].rank);
  }
  bool fits = false;
  for_type_and_rank<kLowest, kHighestRank>(wide, rank, [&]<typename T, int kRank> {
    using Own = Walk<T, Source, kRank>;
    constexpr int kStageBytes = sizeof(typename Own::Stage);
    const int resident = stages_that_fit(kStageBytes, 0, Own::kResident) >= 2 ? Own::kResident : 1;
    job.stages = stages_that_fit(kStageBytes, 0, resident);
    const int bytes = std::max<int>(job.stages * kStageBytes, sizeof(typename Own::Held));
    fits = job.stages >= 2 && bytes <= card_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    if (!fits) return;
    const int steps = divide_up(wide.columns, Own::kColumns);
    dim3 grid(Source::kInputs == 1 ? job.count : 1, divide_up(wide.rows, Own::kRows));
    job.steps_each = steps_for_each(steps, grid.x * grid.y,
                                    resident * card_attribute(cudaDevAttrMultiProcessorCount),
                                    product_partials_size(wide.rows, 1) / wide.rows);
    grid.z = divide_up(steps, job.steps_each);

    const auto kernel = low_rank_rows_kernel<T, Source, kRank>;
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
    kernel<<<grid, Own::kThreads, bytes, stream>>>(job);
    if (grid.z > 1) add_partials(job, {kRank, job.steps_each * Own::kColumns}, stream);
  });
  return fits;
}

template <typename Source>
void start_forward(const LowRankJob& job, Stream stream) {
  if (!start<Source>(job, stream)) throw std::runtime_error("low_rank: too little shared memory");
}

}  // namespace

void low_rank(std::span<const LowRank> jobs, Stream stream) {
  start_forward<Stored>(LowRankJob::of(jobs), stream);
}

void gate_low_rank(Activation activation, const Matrix& gate_up, const LowRank& output,
                   Stream stream) {
  start_forward<Gated>({activation, {side_of(gate_up, 0), side_of(gate_up, 1)}, {output}, 1},
                       stream);
}

bool gate_low_rank_backward(const GateLowRankBackward& job, Stream stream) {
  return start<GatedBackward, 2 * kHighestRankForBoth>(LowRankJob::of(job), stream);
}

}  // namespace ftune::kernels::by_rows
