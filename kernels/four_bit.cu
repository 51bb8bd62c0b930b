// Matrices in four bits, as bitsandbytes lays them out.
//
//   w[i] = table[code[i]] · scale[i / block]
//   scale[j] = scale_table[scale_code[j]] · group_maximum[j / 256] + offset,  if nested
//
// To quantize, a warp takes a block and each lane makes one byte of it. To dequantize, a thread
// takes a pack from each of several rows, and has all their loads in flight before its first
// store. Memory bandwidth is the bound: 2.5 bytes a weight.
#include <algorithm>

#include "kernels/code_book.cuh"
#include "kernels/four_bit.hpp"

namespace ftune::kernels {
namespace {

constexpr int kThreads = 128;
constexpr int kRows = 4;
static_assert(kNf4Block == 2 * kWarp);

__device__ const CodeBook<16> kWeightBook = kNf4;
__device__ const DynamicBook kScaleBook = kSignedBook;

template <typename T>
__global__ void __launch_bounds__(kThreads) quantize_kernel(const Quantize job) {
  const int64_t count = job.source.rows * job.source.columns;
  const int64_t first = 2 * (int64_t{blockIdx.x} * kThreads + threadIdx.x);
  const auto weight = [&](int64_t index) {
    return index < count ? static_cast<float>(*element<T>(job.source, 0, index)) : 0.0F;
  };
  const float even = weight(first);
  const float odd = weight(first + 1);
  const float scale = warp_largest(larger(fabsf(even), fabsf(odd)));
  if (first >= count) return;
  const float inverse = inverse_scale(scale);
  job.codes[first / 2] =
      kWeightBook.nearest(even * inverse) << 4 | kWeightBook.nearest(odd * inverse);
  if (first % kNf4Block == 0) job.scales[first / kNf4Block] = scale;
}

__global__ void __launch_bounds__(kDynamicBlock) nest_scales_kernel(const NestScales job) {
  const int64_t index = int64_t{blockIdx.x} * kDynamicBlock + threadIdx.x;
  const float centred = index < job.count ? job.scales[index] - *job.offset : 0;
  const float maximum =
      block_reduce(fabsf(centred), 0.0F, [](float a, float b) { return larger(a, b); });
  if (index < job.count) job.codes[index] = kScaleBook.nearest(centred * inverse_scale(maximum));
  if (threadIdx.x == 0) job.group_maxima[blockIdx.x] = maximum;
}

template <bool kNested>
__device__ float scale_at(const Dequantize& job, int64_t index) {
  const auto block = static_cast<std::uint64_t>(index) >> job.block_bits;
  if constexpr (kNested) {
    const float share = job.scale_table[static_cast<const std::uint8_t*>(job.scales)[block]];
    // Not fused, so that it rounds as it does in bitsandbytes.
    return __fmul_rn(share, job.group_maxima[block / kDynamicBlock]) + *job.offset;
  } else {
    return static_cast<const float*>(job.scales)[block];
  }
}

// Experts' matrices are too small for a launch each.
struct Several {
  Dequantize jobs[16];
};

// `strips` thread blocks lie side by side.
template <typename T, bool kNested>
__global__ void __launch_bounds__(kThreads)
    dequantize_packs_kernel(const __grid_constant__ Several several, unsigned strips) {
  const Dequantize& job = several.jobs[blockIdx.y];
  __shared__ float table[16];
  if (threadIdx.x < 16) table[threadIdx.x] = job.table[threadIdx.x];
  const Matrix& output = job.output;
  const int64_t first_row = int64_t{blockIdx.x / strips} * kRows;
  const int64_t column = int64_t{blockIdx.x % strips * kThreads + threadIdx.x} * kPack;

  std::uint32_t words[kRows];
  float scales[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    // Threads beyond an edge read the last pack, since a branch would keep the loads apart.
    const int64_t index =
        min(first_row + i, output.rows - 1) * output.columns + min(column, output.columns - kPack);
    words[i] = reinterpret_cast<const std::uint32_t*>(job.codes)[index / kPack];
    scales[i] = scale_at<kNested>(job, index);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const Pack pack =
        make_pack([&](int j) { return table[words[i] >> 4 * (j ^ 1) & 15] * scales[i]; });
    if (first_row + i < output.rows && column < output.columns) {
      store<T>(output, first_row + i, column, pack);
    }
  }
}

template <typename T, bool kNested>
__global__ void __launch_bounds__(kThreads)
    dequantize_elements_kernel(const __grid_constant__ Several several) {
  const Dequantize& job = several.jobs[blockIdx.y];
  const Matrix& output = job.output;
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= output.rows * output.columns) return;
  const int code = job.codes[index / 2] >> (index % 2 == 0 ? 4 : 0) & 15;
  *element<T>(output, index / output.columns, index % output.columns) =
      static_cast<T>(job.table[code] * scale_at<kNested>(job, index));
}

bool alike(const Dequantize& one, const Dequantize& other) {
  return one.packable == other.packable && one.output.rows == other.output.rows &&
         one.output.columns == other.output.columns &&
         (one.group_maxima == nullptr) == (other.group_maxima == nullptr);
}

template <typename T, bool kNested>
void start_dequantize(const Several& several, unsigned count, Stream stream) {
  const Matrix& output = several.jobs[0].output;
  if (several.jobs[0].packable) {
    const int64_t strips = divide_up(output.columns, kThreads * kPack);
    const dim3 blocks(strips * divide_up(output.rows, kRows), count);
    dequantize_packs_kernel<T, kNested><<<blocks, kThreads, 0, stream>>>(several, strips);
  } else {
    const dim3 blocks(divide_up(output.rows * output.columns, kThreads), count);
    dequantize_elements_kernel<T, kNested><<<blocks, kThreads, 0, stream>>>(several);
  }
}

}  // namespace

void quantize(const Quantize& job, Stream stream) {
  const int64_t blocks = divide_up(job.source.rows * job.source.columns, 2 * kThreads);
  launch("quantize", job.source.type,
         [&]<typename T> { quantize_kernel<T><<<blocks, kThreads, 0, stream>>>(job); });
}

void nest_scales(const NestScales& job, Stream stream) {
  nest_scales_kernel<<<divide_up(job.count, kDynamicBlock), kDynamicBlock, 0, stream>>>(job);
  check_launch("nest_scales");
}

void dequantize(std::span<const Dequantize> jobs, Stream stream) {
  for (unsigned count = 0; !jobs.empty(); jobs = jobs.subspan(count)) {
    Several several{};
    for (count = 0; count < std::min(jobs.size(), std::size(several.jobs)); ++count) {
      if (!alike(jobs[count], jobs[0])) break;
      several.jobs[count] = jobs[count];
    }
    launch("dequantize", jobs[0].output.type, [&]<typename T> {
      const auto start =
          jobs[0].group_maxima != nullptr ? start_dequantize<T, true> : start_dequantize<T, false>;
      start(several, count, stream);
    });
  }
}

}  // namespace ftune::kernels
