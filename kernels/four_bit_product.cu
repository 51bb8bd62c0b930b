// A few tokens times a matrix in four bits, which is unpacked in registers and never stored.
//
// The weights are rounded exactly as four_bit.cu rounds them, so sampling sees the matrix that
// training does. A thread block takes 32 outputs of 32 tokens. Its warps take turns along the inner
// dimension, and their sums are added in a fixed order. The weights are the left operand of
// mma.sync and the tokens the right; since a sum doesn't care in which order its columns come, a
// lane simply takes eight neighbours of each. Looking codes up in shared memory is the bound.
#include "kernels/code_book.hpp"
#include "kernels/four_bit_product.hpp"
#include "kernels/tiles/mma.cuh"

namespace ftune::kernels {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kStrips = 2;
constexpr int kOutputs = kStrips * kStripRows;
constexpr int kTokens = 32;
constexpr int kSlice = kQuad * kPack;  // The columns that a quad multiplies at once,
constexpr int kChunk = 4 * kSlice;     // and those whose codes it loads at once.
static_assert(kChunk == 2 * kProductUnit);

// A strip's part of a chunk, as it comes from memory. Each lane of a quad has a slice of both its
// rows, and one of their four scales.
struct Loaded {
  uint4 codes[2];
  float scale;  // Or its group's maximum, if it is nested,
  int scale_code;
};

// Gives lane i of each quad word i of all four.
__device__ uint4 transpose_in_quad(uint4 words) {
  const auto trade = [](std::uint32_t& low, std::uint32_t& high, int distance) {
    const bool upper = (threadIdx.x & distance) != 0;
    const std::uint32_t received = __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
    low = upper ? received : low;
    high = upper ? high : received;
  };
  trade(words.x, words.y, 1);
  trade(words.z, words.w, 1);
  trade(words.x, words.z, 2);
  trade(words.y, words.w, 2);
  return words;
}

template <typename T>
__device__ uint4 unpack(std::uint32_t codes, const float* table, float scale) {
  // Each byte of these is the offset of an entry in the table.
  const std::uint32_t even = codes >> 2 & 0x3c3c3c3c;
  const std::uint32_t odd = codes << 2 & 0x3c3c3c3c;
  Strip<16> weights;
  weights.update([&](float /*unset*/, int i) {
    const std::uint32_t offset = __byte_perm(i % 2 == 0 ? even : odd, 0, 0x4440 + i / 2);
    return *reinterpret_cast<const float*>(reinterpret_cast<const char*>(table) + offset) * scale;
  });
  const Operand<16> rounded = round_to<T>(weights);
  return {rounded.words[0], rounded.words[1], rounded.words[2], rounded.words[3]};
}

// One thread block's work. Rows and tokens past an edge repeat the last, and aren't written.
template <typename Card, typename T>
class Tile {
 public:
  __device__ explicit Tile(const FourBitProduct& job)
      : job_(job), part_(job.parts[0]), first_row_(blockIdx.x * kOutputs) {
#pragma unroll
    for (int next = 1; next < kMostPackedParts; ++next) {
      if (first_row_ < part_.rows) break;
      first_row_ -= divide_up(part_.rows, kOutputs) * kOutputs;
      part_start_ += part_.rows;
      part_ = job.parts[next];
    }
  }

  __device__ void add_packed() {
    __shared__ float table[16];
    __shared__ float scale_table[kDynamicBlock];
    Loaded next[kStrips];
    const int first = threadIdx.x / kWarp * kChunk;
    load(next, first);
    static_assert(kThreads == kDynamicBlock);
    if (threadIdx.x < 16) table[threadIdx.x] = part_.table[threadIdx.x];
    if (nested()) scale_table[threadIdx.x] = part_.scale_table[threadIdx.x];
    const float offset = nested() ? *part_.offset : 0;
    __syncthreads();

    for (int column = first; column < inputs(); column += kWarps * kChunk) {
      Loaded now[kStrips];
#pragma unroll
      for (int s = 0; s < kStrips; ++s) now[s] = next[s];
      if (column + kWarps * kChunk < inputs()) load(next, column + kWarps * kChunk);
#pragma unroll
      for (Loaded& strip : now) {
        if (nested()) strip.scale = __fmul_rn(scale_table[strip.scale_code], strip.scale) + offset;
        for (uint4& codes : strip.codes) codes = transpose_in_quad(codes);
      }
#pragma unroll
      for (int slice = 0; slice < kChunk / kSlice; ++slice) {
        if (slice == 2 && column + kProductUnit == inputs()) break;
        add_slice(column + slice * kSlice, [&](int strip, int half) {
          const uint4& codes = now[strip].codes[half];
          const std::uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
          const float scale = __shfl_sync(kAllLanes, now[strip].scale, 2 * half + slice / 2, kQuad);
          return unpack<T>(words[slice], table, scale);
        });
      }
    }
  }

  // The last warps start, because they have had the fewest chunks.
  __device__ void add_border() {
    const int first = (kWarps - 1 - threadIdx.x / kWarp) * kSlice;
    for (int column = first; column < job_.border.columns; column += kWarps * kSlice) {
      add_slice(inputs() + column, [&](int strip, int half) {
        return pack_at(job_.border, part_start_ + row_of(strip, half), column);
      });
    }
  }

  __device__ void write() const {
    __shared__ float by_warp[kWarps][kTokens][kOutputs + kQuad];
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
#pragma unroll
      for (int i = 0; i < sums_[s].kCount; ++i) {
        by_warp[threadIdx.x / kWarp][first_column() + column_of(i)]
               [s * kStripRows + strip_row(half_of(i))] = sums_[s].values[i];
      }
    }
    __syncthreads();
    const int row = threadIdx.x % kOutputs;
    if (first_row_ + row >= part_.rows) return;
    const int tokens = min(kTokens, static_cast<int>(job_.output.rows) - first_token());
    for (int token = threadIdx.x / kOutputs; token < tokens; token += kThreads / kOutputs) {
      float sum = 0;
#pragma unroll
      for (const auto& warp : by_warp) sum += warp[token][row];
      const auto blend_as = [&]<typename Output>(Output /*type*/) {
        Output& output =
            *element<Output>(job_.output, first_token() + token, part_start_ + first_row_ + row);
        const float kept = job_.keep != 0 ? job_.keep * static_cast<float>(output) : 0;
        output = static_cast<Output>(job_.scale * sum + kept);
      };
      job_.output.type == Type::fp32 ? blend_as(float()) : blend_as(T());
    }
  }

 private:
  __device__ bool nested() const { return part_.group_maxima != nullptr; }
  __device__ int inputs() const { return job_.input.columns - job_.border.columns; }
  __device__ static int first_token() { return blockIdx.y * kTokens; }

  __device__ int row_of(int strip, int half) const {
    return min(first_row_ + strip * kStripRows + strip_row(half), part_.rows - 1);
  }

  // This lane's pack of the slice that starts at `column`.
  __device__ static uint4 pack_at(const Matrix& matrix, int row, int column) {
    return __ldg(reinterpret_cast<const uint4*>(
        element<T>(matrix, row, column + threadIdx.x % kQuad * kPack)));
  }

  __device__ void load(Loaded (&strips)[kStrips], int column) const {
    const int place = threadIdx.x % kQuad;
    const auto index = [&](int row, int offset) {
      return int64_t{row} * inputs() + min(column + offset, inputs() - kSlice);
    };
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const std::uint8_t* const codes =
            part_.codes + (index(row_of(s, half), place * kSlice) >> 1);
        strips[s].codes[half] = __ldcs(reinterpret_cast<const uint4*>(codes));
      }
      const std::uint64_t block =
          index(row_of(s, place / 2), place % 2 * kProductUnit) >> part_.block_bits;
      if (nested()) {
        strips[s].scale = __ldg(part_.group_maxima + block / kDynamicBlock);
        strips[s].scale_code = __ldg(static_cast<const std::uint8_t*>(part_.scales) + block);
      } else {
        strips[s].scale = __ldg(static_cast<const float*>(part_.scales) + block);
      }
    }
  }

  // `weights_of(strip, half)` gives this lane's pack of a row of weights.
  template <typename WeightsOf>
  __device__ void add_slice(int column, WeightsOf weights_of) {
    uint4 inputs[kTokens / 8];
#pragma unroll
    for (int n = 0; n < kTokens / 8; ++n) {
      const int token = first_token() + n * 8 + strip_row(0);
      inputs[n] = pack_at(job_.input, min(token, static_cast<int>(job_.input.rows) - 1), column);
    }
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      const uint4 upper = weights_of(s, 0);
      const uint4 lower = weights_of(s, 1);
      const std::uint32_t left[] = {upper.x, lower.x, upper.y, lower.y,
                                    upper.z, lower.z, upper.w, lower.w};
#pragma unroll
      for (int n = 0; n < kTokens / 8; ++n) {
        const std::uint32_t right[] = {inputs[n].x, inputs[n].y, inputs[n].z, inputs[n].w};
        Card::template multiply_add<T>(sums_[s].values + 4 * n, left, right);
        Card::template multiply_add<T>(sums_[s].values + 4 * n, left + 4, right + 2);
      }
    }
  }

  const FourBitProduct& job_;
  PackedPart part_;
  int first_row_;       // In the part,
  int part_start_ = 0;  // whose own first row is this output.
  Strip<kTokens> sums_[kStrips] = {};
};

template <typename Card, typename T>
__global__ void __launch_bounds__(kThreads, 2)
    product_kernel(const __grid_constant__ FourBitProduct job) {
  if constexpr (kCompiledCapability >= Card::kCapability) {
    Tile<Card, T> tile(job);
    tile.add_packed();
    tile.add_border();
    tile.write();
  } else {
    __trap();
  }
}

}  // namespace

void four_bit_product(const FourBitProduct& job, int capability, Stream stream) {
  dim3 blocks(0, divide_up(job.input.rows, kTokens));
  for (const PackedPart& part : job.parts) blocks.x += divide_up(part.rows, kOutputs);
  auto kernel = capability >= Ampere::kCapability ? product_kernel<Ampere, __half>
                                                  : product_kernel<Turing, __half>;
  if (job.input.type == Type::bf16) kernel = product_kernel<Ampere, __nv_bfloat16>;
  kernel<<<blocks, kThreads, 0, stream>>>(job);
  check_launch("four_bit_product");
}

}  // namespace ftune::kernels
