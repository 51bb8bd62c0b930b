// Axial RoPE: each pair of a head rotates by its frequency times the position on its own axis.
//
// A row of thread blocks takes a token, and a thread some neighbouring pairs: as many of a pack as
// the distance within a pair allows, since towers' heads needn't halve into whole packs as those of
// rope.cu do. While those are on their way, the thread block puts the cosines and sines that all
// heads share in shared memory. Memory bandwidth is the bound.
#include <type_traits>

#include "kernels/axial_rope.hpp"
#include "kernels/device.cuh"

namespace ftune::kernels {
namespace {

constexpr int kThreads = 128;

// Neighbouring elements, which move as whole words.
template <typename T, int kCount>
class Neighbours {
 public:
  __device__ explicit Neighbours(const T* from) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) words_[i] = reinterpret_cast<const Word*>(from)[i];
  }

  __device__ T& operator[](int i) { return reinterpret_cast<T*>(words_)[i]; }

  __device__ void write(T* to) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) reinterpret_cast<Word*>(to)[i] = words_[i];
  }

 private:
  static constexpr int kBytes = kCount * sizeof(T);
  using Word = std::conditional_t<
      kBytes >= 16, uint4,
      std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, std::uint32_t, T>>>;
  static constexpr int kWords = kBytes / sizeof(Word);

  Word words_[kWords];
};

template <typename T, int kCount>
__global__ void __launch_bounds__(kThreads) axial_rope_kernel(const AxialRope job) {
  __shared__ __align__(16) float cosines[kMostAxialPairs];
  __shared__ __align__(16) float sines[kMostAxialPairs];
  const int64_t row = blockIdx.x;
  const int first = (blockIdx.y * kThreads + threadIdx.x) * kCount;
  const bool has_pairs = 2 * first < job.input.columns;
  const int column = has_pairs ? first / job.apart * job.apart + first : 0;
  Neighbours<T, kCount> low(element<T>(job.input, row, column));
  Neighbours<T, kCount> high(element<T>(job.input, row, column + job.apart));

  for (int pair = threadIdx.x; pair < job.pairs; pair += kThreads) {
    const auto position = static_cast<float>(job.positions[job.axes[pair] * job.input.rows + row]);
    sincosf(job.direction * position * job.frequencies[pair], &sines[pair], &cosines[pair]);
  }
  __syncthreads();
  if (!has_pairs) return;

  Neighbours<float, kCount> cosine(cosines + first % job.pairs);
  Neighbours<float, kCount> sine(sines + first % job.pairs);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const auto x = static_cast<float>(low[i]);
    const auto y = static_cast<float>(high[i]);
    low[i] = static_cast<T>(x * cosine[i] - y * sine[i]);
    high[i] = static_cast<T>(y * cosine[i] + x * sine[i]);
  }
  low.write(element<T>(job.output, row, column));
  high.write(element<T>(job.output, row, column + job.apart));
}

template <typename T, int kCount = kPack>
void start(const AxialRope& job, Stream stream) {
  if constexpr (kCount > 1) {
    if (job.apart % kCount != 0) return start<T, kCount / 2>(job, stream);
  }
  const dim3 blocks(job.input.rows, divide_up(job.input.columns / 2, int64_t{kCount} * kThreads));
  axial_rope_kernel<T, kCount><<<blocks, kThreads, 0, stream>>>(job);
}

}  // namespace

void axial_rope(const AxialRope& job, Stream stream) {
  launch("axial_rope", job.input.type, [&]<typename T> { start<T>(job, stream); });
}

}  // namespace ftune::kernels
