// The product of hopper.cu, for the few tokens of a decoding step, on any card.
//
// Reading the weights is the bound, so codes go straight to registers, are widened to fp16, and
// meet in mma.sync. A thread block takes 32 outputs of 32 tokens. Its warps take turns along the
// rows, 64 bytes each, and their sums are added in a fixed order. A sum doesn't care which column
// is which, as long as both factors agree, so each lane reads 16 neighbouring bytes of its rows.
#include "kernels/fp8/codes.cuh"
#include "kernels/tiles/mma.cuh"

namespace ftune::kernels {
namespace {

constexpr int kWarps = 8;
constexpr int kSide = 32;
constexpr int kEights = kSide / 8;
constexpr int kTurnBytes = kWarps * kQuad * sizeof(uint4);  // Of a row, for all warps.
constexpr int kTurnsAtOnce = 2;

using Sums = Strip<kSide>[kSide / kStripRows];  // Outputs down, and tokens across.

// A thread block's rows of a factor, as bytes.
struct Factor {
  const void* data;
  int64_t stride;
  int64_t bytes;
  int64_t first;
  int64_t rows;  // Of the whole. Rows past these repeat the last.

  // Of every eighth row.
  __device__ void read(uint4 (&packs)[kEights], int byte) const {
#pragma unroll
    for (int i = 0; i < kEights; ++i) {
      const int64_t row = min(first + strip_row(i), rows - 1);
      const auto* from = static_cast<const std::byte*>(data) + row * stride + byte;
      packs[i] = byte < bytes ? __ldg(reinterpret_cast<const uint4*>(from)) : uint4{};
    }
  }
};

// A pack's `i`th pair of 16-bit numbers.
template <typename Stored>
__device__ std::uint32_t pair_of(const uint4& pack, int i) {
  const std::uint32_t words[]{pack.x, pack.y, pack.z, pack.w};
  if constexpr (sizeof(Stored) == 1) return widen(words[i / 2], i % 2 == 1);
  return words[i % 4];
}

template <typename Card, typename Stored>
__device__ void add_product(Sums& sums, const Factor& weight, const Factor& input) {
  using T = std::conditional_t<sizeof(Stored) == 1, __half, Stored>;
  const int own = (threadIdx.x / kWarp * kQuad + threadIdx.x % kQuad) * sizeof(uint4);
  for (int start = 0; start < weight.bytes; start += kTurnsAtOnce * kTurnBytes) {
    uint4 weights[kTurnsAtOnce][kEights];
    uint4 inputs[kTurnsAtOnce][kEights];
#pragma unroll
    for (int turn = 0; turn < kTurnsAtOnce; ++turn) {
      weight.read(weights[turn], start + turn * kTurnBytes + own);
      input.read(inputs[turn], start + turn * kTurnBytes + own);
    }
#pragma unroll
    for (int turn = 0; turn < kTurnsAtOnce; ++turn) {
      if (start + turn * kTurnBytes + own / 64 * 64 >= weight.bytes) break;
#pragma unroll
      for (int k = 0; k < int{8 / sizeof(Stored)}; k += 2) {
#pragma unroll
        for (int i = 0; i < kEights * kEights / 2; ++i) {
          const int strip = i / kEights;
          const uint4& upper = weights[turn][2 * strip];
          const uint4& lower = weights[turn][2 * strip + 1];
          const uint4& tokens = inputs[turn][i % kEights];
          const std::uint32_t left[]{pair_of<Stored>(upper, k), pair_of<Stored>(lower, k),
                                     pair_of<Stored>(upper, k + 1), pair_of<Stored>(lower, k + 1)};
          const std::uint32_t right[]{pair_of<Stored>(tokens, k), pair_of<Stored>(tokens, k + 1)};
          Card::template multiply_add<T>(sums[strip].values + i % kEights * 4, left, right);
        }
      }
    }
  }
}

template <typename Card, typename T>
__device__ void compute(const Fp8Product& job) {
  __shared__ float by_warp[kWarps][kSide][kSide + 4];
  const int64_t output = int64_t{blockIdx.x} * kSide;
  const int64_t token = int64_t{blockIdx.y} * kSide;
  const auto codes = [](const Fp8& matrix, int64_t first) {
    return Factor{matrix.codes, matrix.stride, matrix.columns, first, matrix.rows};
  };
  const auto numbers = [](const Matrix& matrix, int64_t first) {
    return Factor{matrix.data, 2 * matrix.stride, 2 * matrix.columns, first, matrix.rows};
  };

  Sums sums = {};
  add_product<Card, std::uint8_t>(sums, codes(job.weight, output), codes(job.input, token));
  const float common = job.weight.scales[0] * kWidening * kWidening;
#pragma unroll
  for (Strip<kSide>& strip : sums) {
    strip.update([&](float sum, int i) {
      const int64_t row = min(token + first_column() + column_of(i), job.input.rows - 1);
      return sum * (common * job.input.scales[row]);
    });
  }
  add_product<Card, T>(sums, numbers(job.thin_weight, output), numbers(job.thin_input, token));

#pragma unroll
  for (int strip = 0; strip < kSide / kStripRows; ++strip) {
#pragma unroll
    for (int i = 0; i < Strip<kSide>::kCount; ++i) {
      by_warp[threadIdx.x / kWarp][first_column() + column_of(i)]
             [strip * kStripRows + strip_row(half_of(i))] = sums[strip].values[i];
    }
  }
  __syncthreads();
  const int column = lane_index();
  for (int row = threadIdx.x / kWarp; row < kSide; row += kWarps) {
    float sum = 0;
#pragma unroll
    for (const auto& part : by_warp) sum += part[row][column];
    if (token + row < job.output.rows && output + column < job.output.columns)
      *element<T>(job.output, token + row, output + column) = static_cast<T>(sum * job.scale);
  }
}

template <typename Card, typename T>
__global__ void __launch_bounds__(kWarps* kWarp, 2)
    fp8_product_of_few_kernel(const __grid_constant__ Fp8Product job) {
  if constexpr (kCompiledCapability >= Card::kCapability) {
    compute<Card, T>(job);
  } else {
    __trap();
  }
}

}  // namespace

void fp8_product_of_few(const Fp8Product& job, int capability, Stream stream) {
  const dim3 blocks(divide_up(job.output.columns, kSide), divide_up(job.output.rows, kSide));
  auto kernel = capability >= Ampere::kCapability ? fp8_product_of_few_kernel<Ampere, __half>
                                                  : fp8_product_of_few_kernel<Turing, __half>;
  if (job.output.type == Type::bf16) kernel = fp8_product_of_few_kernel<Ampere, __nv_bfloat16>;
  kernel<<<blocks, kWarps * kWarp, 0, stream>>>(job);
  check_launch("fp8_product");
}

}  // namespace ftune::kernels
