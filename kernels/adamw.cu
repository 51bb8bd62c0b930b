// AdamW over all trained tensors at once.
//
//   g ← g·factor,   m ← β₁m + (1−β₁)g,   v ← β₂v + (1−β₂)g²
//   p ← p·(1 − rate·decay) − rate·m̂ / (√v̂ + ε)
//
// With 8-bit moments the decay comes last, as in bitsandbytes, and the step uses m and v before
// they are rounded.
//
// A thread block takes a chunk, and a warp the 256 elements that share a scale. Memory bandwidth is
// the bound: 34 bytes a weight, or 22 with 8-bit moments.
#include "kernels/adamw.hpp"
#include "kernels/code_book.cuh"
#include "kernels/trained_tensors.cuh"

namespace ftune::kernels {
namespace {

constexpr int kPerLane = kDynamicBlock / kWarp;
static_assert(kChunk % kDynamicBlock == 0);

__device__ const DynamicBook kMeanBook = kSignedBook;
__device__ const DynamicBook kSquareBook = kUnsignedBook;

struct Entry : TrainedTensor, Moments {};

__device__ Entry entry_of(const AdamW& job, const Chunk& chunk) {
  return {job.all.tensors[chunk.tensor], job.moments[chunk.tensor]};
}

__device__ bool in_eight_bits(const Entry& tensor) { return tensor.mean.scales != nullptr; }

__global__ void count_kernel(const AdamW job) { *job.updates += *job.applied != 0 ? 1 : 0; }

struct Weight {
  float gradient;
  float master;
  float mean;
  float square;
};

struct Rule {
  __device__ static Rule of(const AdamW& job, bool decays) {
    const AdamWSettings& s = job.settings;
    const auto step = static_cast<double>(*job.updates + 1);
    return {.gradient_factor = static_cast<float>(*job.gradient_factor),
            .keep = static_cast<float>(decays ? 1 - s.rate * s.weight_decay : 1),
            .mean_keep = static_cast<float>(s.beta1),
            .mean_share = static_cast<float>(1 - s.beta1),
            .square_keep = static_cast<float>(s.beta2),
            .square_share = static_cast<float>(1 - s.beta2),
            .step_size = static_cast<float>(s.rate / (1 - pow(s.beta1, step))),
            .root_correction = static_cast<float>(rsqrt(1 - pow(s.beta2, step))),
            .epsilon = static_cast<float>(s.epsilon)};
  }

  float gradient_factor, keep, mean_keep, mean_share, square_keep, square_share, step_size,
      root_correction, epsilon;
};

// What a thread block's threads share.
struct Updater {
  template <bool kEightBit>
  __device__ static float read(const Moment& moment, const DynamicBook& book, int64_t first,
                               unsigned offset) {
    if constexpr (kEightBit) {
      return book.values[(static_cast<const std::uint8_t*>(moment.values) + first)[offset]] *
             moment.scales[first / kDynamicBlock];
    } else {
      return (static_cast<const float*>(moment.values) + first)[offset];
    }
  }

  // The element at first + offset, which shares its scale with the one at `first`.
  template <bool kEightBit>
  __device__ Weight read(const Entry& tensor, int64_t first, unsigned offset = 0) const {
    return {(tensor.gradient + first)[offset], (tensor.master + first)[offset],
            read<kEightBit>(tensor.mean, mean_book, first, offset),
            read<kEightBit>(tensor.square, square_book, first, offset)};
  }

  template <bool kEightBit>
  __device__ Weight updated(const Weight& old) const {
    const float g = old.gradient * rule.gradient_factor;
    // Not fused, so that the moments round to the same codes as on the CPU.
    const float m = __fmul_rn(old.mean, rule.mean_keep) + __fmul_rn(g, rule.mean_share);
    const float v = __fmul_rn(old.square, rule.square_keep) + __fmul_rn(g * rule.square_share, g);
    const float move = rule.step_size * (m / (sqrtf(v) * rule.root_correction + rule.epsilon));
    return {0, kEightBit ? (old.master - move) * rule.keep : old.master * rule.keep - move, m, v};
  }

  Rule rule;
  DynamicBook mean_book;
  DynamicBook square_book;
};

// One thread works the rule out, since that takes two powers in double precision.
__device__ const Updater& block_updater(const AdamW& job, const Entry& tensor) {
  __shared__ Updater updater;
  if (in_eight_bits(tensor)) {
    share_book(updater.mean_book, kMeanBook);
    share_book(updater.square_book, kSquareBook);
  }
  if (threadIdx.x == 0) updater.rule = Rule::of(job, tensor.decays);
  __syncthreads();
  return updater;
}

template <typename T>
__global__ void __launch_bounds__(kChunkThreads) rehearse_kernel(const AdamW job) {
  const Chunk chunk = job.all.chunks[blockIdx.x];
  const Entry tensor = entry_of(job, chunk);
  const Updater& updater = block_updater(job, tensor);
  bool finite = true;
  for_own_elements(chunk, tensor, [&](int64_t index) {
    const Weight next = in_eight_bits(tensor)
                            ? updater.updated<true>(updater.read<true>(tensor, index))
                            : updater.updated<false>(updater.read<false>(tensor, index));
    finite &= isfinite(float{static_cast<T>(next.master)}) && isfinite(next.square);
  });
  if (!finite) *job.applied = 0;
}

// A warp updates the elements from `first` that share a scale, as far as they are before `end`.
template <typename T, bool kEightBit>
__device__ void update_span(const Updater& updater, const Entry& tensor, int64_t first,
                            int64_t end) {
  const unsigned lane = threadIdx.x % kWarp;
  const unsigned count = min(end - first, int64_t{kDynamicBlock});
  // All loads start before the first division, whose branches would keep them apart. Lanes beyond
  // the end repeat the last element, which changes no maximum.
  Weight next[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    next[i] = updater.read<kEightBit>(tensor, first, min(lane + i * kWarp, count - 1));
  }
  float mean_scale = 0;
  float square_scale = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    next[i] = updater.updated<kEightBit>(next[i]);
    mean_scale = fmaxf(mean_scale, fabsf(next[i].mean));
    square_scale = fmaxf(square_scale, next[i].square);
  }
  __syncwarp();  // All have read before any writes.
  if constexpr (kEightBit) {
    mean_scale = warp_largest(mean_scale);
    square_scale = warp_largest(square_scale);
    if (lane == 0) {
      tensor.mean.scales[first / kDynamicBlock] = mean_scale;
      tensor.square.scales[first / kDynamicBlock] = square_scale;
    }
  }

  const float mean_inverse = inverse_scale(mean_scale);
  const float square_inverse = inverse_scale(square_scale);
  const auto columns = static_cast<unsigned>(tensor.value.columns);
  const int64_t gap = tensor.value.stride - columns;
  const int64_t first_row = first / columns;
  const unsigned column = first % columns + lane;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    if (lane + i * kWarp >= count) break;
    const int64_t index = first + lane + i * kWarp;
    if constexpr (kEightBit) {
      static_cast<std::uint8_t*>(tensor.mean.values)[index] =
          updater.mean_book.nearest_of_same_sign(next[i].mean * mean_inverse);
      static_cast<std::uint8_t*>(tensor.square.values)[index] =
          updater.square_book.nearest(next[i].square * square_inverse);
    } else {
      static_cast<float*>(tensor.mean.values)[index] = next[i].mean;
      static_cast<float*>(tensor.square.values)[index] = next[i].square;
    }
    tensor.gradient[index] = next[i].gradient;
    tensor.master[index] = next[i].master;
    const int64_t skipped = gap == 0 ? 0 : (first_row + (column + i * kWarp) / columns) * gap;
    *element<T>(tensor.value, 0, index + skipped) = static_cast<T>(next[i].master);
  }
}

// Three thread blocks to a multiprocessor are the most that fit without spilling registers.
template <typename T>
__global__ void __launch_bounds__(kChunkThreads, 3) update_kernel(const AdamW job) {
  const Chunk chunk = job.all.chunks[blockIdx.x];
  const Entry tensor = entry_of(job, chunk);
  if (*job.applied == 0) {
    for_own_elements(chunk, tensor, [&](int64_t index) { tensor.gradient[index] = 0; });
    return;
  }
  const Updater& updater = block_updater(job, tensor);
  const int64_t end = end_of(chunk, tensor);
  for (int64_t first = chunk.first + threadIdx.x / kWarp * kDynamicBlock; first < end;
       first += kChunkThreads * kPerLane) {
    if (in_eight_bits(tensor)) {
      update_span<T, true>(updater, tensor, first, end);
    } else {
      update_span<T, false>(updater, tensor, first, end);
    }
  }
}

}  // namespace

void adamw_rehearse(const AdamW& job, Stream stream) {
  launch("adamw", job.all.value_type, [&]<typename T> {
    rehearse_kernel<T><<<job.all.chunk_count, kChunkThreads, 0, stream>>>(job);
  });
}

void adamw_apply(const AdamW& job, Stream stream) {
  launch("adamw", job.all.value_type, [&]<typename T> {
    update_kernel<T><<<job.all.chunk_count, kChunkThreads, 0, stream>>>(job);
    count_kernel<<<1, 1, 0, stream>>>(job);
  });
}

}  // namespace ftune::kernels
