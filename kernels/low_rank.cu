// A LoRA adapter's two products with a wide matrix Z, which is read, or made, only once:
//
//   P = Z·F    over the columns: u or du           G += Zᵀ·L    over the tokens: dB or dAᵀ
//
// A thread block takes a band of columns and a slice of the tokens, 16 at a time. Each warp holds
// its own columns' part of F and of G in registers throughout, and each lane has its packs of Z
// copied to its own places in shared memory, some steps ahead. Those packs are operands as they
// come: a sum doesn't mind the order of its columns, if F has them in the same. Thread blocks leave
// partial sums, which a second kernel adds in a fixed order. Memory bandwidth is the bound.
#include "kernels/activation.cuh"
#include "kernels/low_rank.hpp"
#include "kernels/tiles/mma.cuh"

#ifdef __NVCC__
#pragma nv_diag_suppress declared_but_not_referenced  // For Turing, little here is used.
#endif

namespace ftune::kernels {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kGroupColumns = kQuad * kPack;  // What a warp's lanes hold side by side.
constexpr int kGroups = kLowRankBand / (kWarps * kGroupColumns);
static_assert(kLowRankStep == kStripRows && kStripRows * kHighestRank == kThreads);

// A source turns packs of its inputs into packs of its planes, the wide matrices, in place. The
// first kProducts planes have a product, and if they were made here, go to memory. kStages steps
// are on their way at once.
struct Stored {
  static constexpr int kInputs = 1, kPlanes = 1, kProducts = 1, kStages = 4;
  static constexpr bool kGradients = true;
};

struct Gated {
  static constexpr int kInputs = 2, kPlanes = 1, kProducts = 1, kStages = 2;
  static constexpr bool kGradients = false;

  __device__ static void make(Activation activation, Pack* packs) {
    packs[0] = make_pack(
        [&](int i) { return activate<true>(activation, packs[0][i]).value * packs[1][i]; });
  }
};

// From g, u and dy, to dg, du and y.
struct GatedBackward {
  static constexpr int kInputs = 3, kPlanes = 3, kProducts = 2, kStages = 1;
  static constexpr bool kGradients = true;

  __device__ static void make(Activation activation, Pack* packs) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const Curve f = activate<true>(activation, packs[0][i]);
      const float u = packs[1][i];
      const float dy = packs[2][i];
      packs[0][i] = dy * u * f.derivative;
      packs[1][i] = dy * f.value;
      packs[2][i] = f.value * u;
    }
  }
};

// A thread block takes all planes, or with a source of one input, the one that its band lies in.
struct LowRankJob {
  Activation activation;
  Matrix inputs[kMostLowRanks];
  LowRank planes[kMostLowRanks];
  int slice_steps;
  int slices;
};

constexpr int steps_in(const Matrix& wide) { return divide_up(wide.rows, kStripRows); }

template <typename Number>
__device__ Number& at(const Tall& matrix, int64_t row, int rank) {
  return static_cast<Number*>(matrix.data)[row * matrix.row_stride + rank * matrix.rank_stride];
}

// Each lane has two neighbours in a row of an 8 × 8 matrix, before and after.
[[maybe_unused]] __device__ std::uint32_t transposed(std::uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

struct alignas(16) Words {
  std::uint32_t words[kPack / 2];
};

template <typename Source>
struct Memory {
  Words inputs[Source::kStages][Source::kInputs][kGroups][2][kThreads];
  // All warps read these, so one more is still in use.
  Words partners[Source::kStages + 1][Source::kPlanes][kWarp];
  // Each warp's part of a step's products, for this step and the one before.
  float4 products[2][Source::kProducts][kWarps][2][kWarp];
};

template <typename T, typename Source>
class Band {
 public:
  __device__ Band(const Matrix* inputs, const LowRank* planes, int band, Memory<Source>& memory)
      : inputs_(inputs), planes_(planes), band_(band), memory_(memory) {}

  __device__ void run(Activation activation, int first, int end) {
    for (int step = first; step < first + kStages; ++step) fetch(step, step < end);
    read_factors();
#pragma unroll 1
    for (int step = first; step < end; ++step) {
      asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 1) : "memory");
      __syncthreads();
      Words packs[kGroups][2][kInputs];
      for_own_packs([&](int input, int group, int half) {
        packs[group][half][input] = memory_.inputs[step % kStages][input][group][half][threadIdx.x];
      });
      fetch(step + kStages, step + kStages < end);
      if (step > first) write_products(step - 1);
      compute(activation, step, packs);
    }
    __syncthreads();
    write_products(end - 1);
    if constexpr (Source::kGradients) write_gradients();
  }

 private:
  static constexpr int kStages = Source::kStages;
  static constexpr int kInputs = Source::kInputs;
  static constexpr int kPlanes = Source::kPlanes;
  static constexpr int kProducts = Source::kProducts;

  __device__ static int warp() { return threadIdx.x / kWarp; }
  __device__ int column(int group) const {
    return band_ * kLowRankBand + (warp() * kGroups + group) * kGroupColumns +
           lane_index() % kQuad * kPack;
  }
  __device__ bool inside(int row, int group) const {
    return row < inputs_->rows && column(group) < inputs_->columns;
  }

  template <typename Visit>
  __device__ static void for_own_packs(Visit visit) {
#pragma unroll
    for (int i = 0; i < kInputs * 2 * kGroups; ++i)
      visit(i / (2 * kGroups), i % kGroups, i / kGroups % 2);
  }

  // What lies outside becomes zeros. A partner's packs lie in the order that ldmatrix takes them.
  __device__ void fetch(int step, bool wanted) {
    const int top = step * kStripRows;
    asm volatile("" ::: "memory");  // Reads of these places stay before it.
    if (wanted) {
      for_own_packs([&](int input, int group, int half) {
        const int row = top + strip_row(half);
        Ampere::copy(&memory_.inputs[step % kStages][input][group][half][threadIdx.x],
                     reinterpret_cast<const Words*>(element<T>(inputs_[input], row, column(group))),
                     inside(row, group));
      });
      if (Source::kGradients && warp() < kPlanes) {
        const Matrix& partner = planes_[warp()].partner;
        const int row = top + lane_index() % 8 + lane_index() / 16 * 8;
        const int rank = lane_index() / 8 % 2 * kPack;
        Ampere::copy(&memory_.partners[step % (kStages + 1)][warp()][lane_index()],
                     reinterpret_cast<const Words*>(element<T>(partner, row, rank)),
                     row < partner.rows && rank < partner.columns);
      }
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  }

  __device__ void read_factors() {
#pragma unroll
    for (int i = 0; i < kProducts * kGroups * 2; ++i) {
      const int plane = i / (kGroups * 2), group = i / 2 % kGroups, half = i % 2;
      const int rank = strip_row(half);
      StoredPack<T> pack{};
      if (rank < planes_[plane].rank && inside(0, group)) {
#pragma unroll
        for (int j = 0; j < kPack; ++j)
          pack.values[j] = at<T>(planes_[plane].factor, column(group) + j, rank);
      }
      copy_pack<T>(&factors_[plane][group][half], &pack);
    }
  }

  __device__ void make(Activation activation, int row, int group, Words (&packs)[kInputs]) const {
    const Matrix held{.data = packs, .stride = kPack};
    Pack values[kInputs];
#pragma unroll
    for (int input = 0; input < kInputs; ++input) values[input] = load<T>(held, input, 0);
    Source::make(activation, values);
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      store<T>(held, plane, 0, values[plane]);
      if (plane < kProducts && inside(row, group))
        copy_pack<T>(element<T>(planes_[plane].wide, row, column(group)), &packs[plane]);
    }
  }

  __device__ void compute(Activation activation, int step, Words (&packs)[kGroups][2][kInputs]) {
    if constexpr (kInputs > 1) {
#pragma unroll
      for (int i = 0; i < kGroups * 2; ++i)
        make(activation, step * kStripRows + strip_row(i % 2), i / 2, packs[i / 2][i % 2]);
    }
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      std::uint32_t partner[4];
      if constexpr (Source::kGradients) {
        load_matrices<true>(
            partner, shared_address(&memory_.partners[step % (kStages + 1)][plane][lane_index()]));
      }
      float4 product[2] = {};
#pragma unroll
      for (int i = 0; i < kGroups * kPack / 2; ++i) {
        const int group = i / (kPack / 2), word = i % (kPack / 2);
        const std::uint32_t* upper = packs[group][0][plane].words + word;
        const std::uint32_t* lower = packs[group][1][plane].words + word;
        if constexpr (Source::kGradients) {
          const std::uint32_t by_token[]{transposed(*upper), transposed(*lower)};
          Ampere::multiply_add<T>(gradients_[plane][group][word], partner, by_token);
        }
        if (plane >= kProducts || word % 2 == 1) continue;
        const std::uint32_t by_column[]{upper[0], lower[0], upper[1], lower[1]};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          Ampere::multiply_add<T>(&product[half].x, by_column,
                                  factors_[plane][group][half].words + word);
        }
      }
      if (plane >= kProducts) continue;
      memory_.products[step % 2][plane][warp()][0][lane_index()] = product[0];
      memory_.products[step % 2][plane][warp()][1][lane_index()] = product[1];
    }
  }

  // As [band, step, thread].
  __device__ void write_products(int step) const {
#pragma unroll
    for (int plane = 0; plane < kProducts; ++plane) {
      float sum = 0;
#pragma unroll
      for (const auto& of_warp : memory_.products[step % 2][plane])
        sum += reinterpret_cast<const float*>(of_warp)[threadIdx.x];
      const int64_t strip = int64_t{band_} * steps_in(*inputs_) + step;
      planes_[plane].product_partials[strip * kThreads + threadIdx.x] = sum;
    }
  }

  // As [slice, rank, column].
  __device__ void write_gradients() const {
#pragma unroll
    for (int i = 0; i < kPlanes * kGroups * 2; ++i) {
      const int plane = i / (kGroups * 2), group = i / 2 % kGroups, half = i % 2;
      if (!inside(0, group)) continue;
      const Matrix partials{.data = planes_[plane].gradient_partials, .stride = inputs_->columns};
      store<float>(
          partials, blockIdx.y * kHighestRank + strip_row(half), column(group),
          make_pack([&](int j) { return gradients_[plane][group][j / 2][2 * half + j % 2]; }));
    }
  }

  const Matrix* inputs_;
  const LowRank* planes_;
  int band_;
  Memory<Source>& memory_;
  Words factors_[kProducts][kGroups][2];                  // By half of the ranks.
  float gradients_[kPlanes][kGroups][kPack / 2][4] = {};  // By word of a pack.
};

template <typename T, typename Source>
__global__ void __launch_bounds__(kThreads, 1)
    low_rank_kernel(const __grid_constant__ LowRankJob job) {
  if constexpr (kCompiledCapability >= Ampere::kCapability) {
    extern __shared__ uint4 memory[];
    int plane = 0;
    int band = blockIdx.x;
    while (Source::kInputs == 1 && band >= low_rank_bands(job.inputs[plane].columns))
      band -= low_rank_bands(job.inputs[plane++].columns);
    const int first = blockIdx.y * job.slice_steps;
    Band<T, Source>(job.inputs + plane, job.planes + plane, band,
                    *reinterpret_cast<Memory<Source>*>(memory))
        .run(job.activation, first, min(first + job.slice_steps, steps_in(job.inputs[0])));
  } else {
    __trap();
  }
}

__device__ float sum_of(const float* partials, int count, int64_t stride) {
  float sum = 0;
#pragma unroll 8
  for (int i = 0; i < count; ++i) sum += partials[i * stride];
  return sum;
}

// A thread block finishes 16 rows of a product, or of a gradient.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    low_rank_sum_kernel(const __grid_constant__ LowRankJob job) {
  const LowRank& plane = job.planes[blockIdx.y];
  const int64_t width = plane.wide.columns;
  const int steps = steps_in(plane.wide);
  if (blockIdx.x >= steps) {
    const int64_t column = (blockIdx.x - steps) * kStripRows + threadIdx.x % kStripRows;
    const int rank = threadIdx.x / kStripRows;
    if (plane.gradient.data == nullptr || column >= width || rank >= plane.rank) return;
    at<float>(plane.gradient, column, rank) +=
        plane.gradient_scale *
        sum_of(plane.gradient_partials + rank * width + column, job.slices, kHighestRank * width);
    return;
  }
  // The thread's place in the sums of two mma: [half of the ranks, lane, value].
  const int lane = threadIdx.x / 4 % kWarp;
  const int row = blockIdx.x * kStripRows + lane / kQuad + half_of(threadIdx.x) * 8;
  const int own = threadIdx.x / (4 * kWarp) * 8 + lane % kQuad * 2 + threadIdx.x % 2;
  if (plane.product.data == nullptr || row >= plane.wide.rows) return;
  const float sum = sum_of(plane.product_partials + blockIdx.x * kThreads + threadIdx.x,
                           low_rank_bands(width), int64_t{steps} * kThreads);
  for (int rank = own; rank < plane.product.columns; rank += kHighestRank)
    *element<T>(plane.product, row, rank) = rank < plane.rank ? plane.product_scale * sum : 0.0F;
}

// The tokens are cut into as many slices as let all thread blocks run at once.
template <typename Source>
void start(LowRankJob& job, int planes, Stream stream) {
  int64_t bands = 0;
  int64_t widest = 0;
  for (int i = 0; i < (Source::kInputs == 1 ? planes : 1); ++i) {
    bands += low_rank_bands(job.inputs[i].columns);
    widest = std::max(widest, job.inputs[i].columns);
  }
  const int steps = steps_in(job.inputs[0]);
  const int blocks = std::min(card_attribute(cudaDevAttrMultiProcessorCount), kMostLowRankBlocks);
  constexpr int kFewestSteps = 2;
  job.slice_steps = std::max<int>(divide_up(steps, std::max<int>(blocks / bands, 1)), kFewestSteps);
  job.slices = divide_up(steps, job.slice_steps);

  static_assert(sizeof(Memory<Source>) <= Ampere::kSharedBytes);
  const bool bf16 = job.inputs[0].type == Type::bf16;
  const auto kernel =
      bf16 ? low_rank_kernel<__nv_bfloat16, Source> : low_rank_kernel<__half, Source>;
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Memory<Source>));
  kernel<<<dim3(bands, job.slices), kThreads, sizeof(Memory<Source>), stream>>>(job);
  const auto sum = bf16 ? low_rank_sum_kernel<__nv_bfloat16> : low_rank_sum_kernel<__half>;
  const int64_t strips = steps + (Source::kGradients ? divide_up(widest, kStripRows) : 0);
  sum<<<dim3(strips, planes), kThreads, 0, stream>>>(job);
  check_launch("low_rank");
}

}  // namespace

void low_rank(std::span<const LowRank> jobs, Stream stream) {
  LowRankJob job{};
  for (std::size_t i = 0; i < jobs.size(); ++i) job.inputs[i] = (job.planes[i] = jobs[i]).wide;
  start<Stored>(job, jobs.size(), stream);
}

void gate_low_rank(Activation activation, const Matrix& gate_up, const LowRank& output,
                   Stream stream) {
  LowRankJob job{activation, {side_of(gate_up, 0), side_of(gate_up, 1)}, {output}};
  start<Gated>(job, 1, stream);
}

void gate_low_rank_backward(const GateLowRankBackward& whole, Stream stream) {
  LowRankJob job{whole.activation,
                 {side_of(whole.gate_up, 0), side_of(whole.gate_up, 1), whole.output_gradient},
                 {whole.gate, whole.up, whole.output}};
  start<GatedBackward>(job, 3, stream);
}

}  // namespace ftune::kernels
