// The elementwise steps of a hyper-connection, over S streams:
//
//   mix:     m = Σ nₛ·σ(gₛ) / S         dnₛ = dm·σ(gₛ) / S       dgₛ = dnₛ·nₛ·(1 − σ(gₛ))
//   inject:  yₛ = xₛ + 2·σ(lₛ)·b        db = Σ 2·σ(lₛ)·dyₛ       dlₛ = 2·σ′(lₛ)·(dyₛ ⋅ b)
//
// A thread block takes a token, and a thread some packs of it in every stream. Memory bandwidth is
// the bound.
#include "kernels/hyper_connection.hpp"
#include "kernels/recurrent/elements.cuh"

namespace ftune::kernels {
namespace {

using scan::sigmoid;

constexpr int kThreads = 256;

template <typename Visit>
__device__ void for_own_packs(int64_t width, Visit visit) {
  for (int64_t column = kPack * threadIdx.x; column < width; column += kPack * kThreads)
    visit(column);
}

template <typename Wide, typename T>
__global__ void __launch_bounds__(kThreads) mix_kernel(const MixStreams job) {
  const int64_t row = blockIdx.x;
  const int64_t width = job.mixed.columns;
  const float share = static_cast<float>(width) / static_cast<float>(job.normed.columns);
  for_own_packs(width, [&](int64_t column) {
    Pack sum{};
    for (int64_t own = column; own < job.normed.columns; own += width) {
      const Pack n = load<T>(job.normed, row, own);
      const Pack g = load<T>(job.gates, row, own);
      sum = make_pack([&](int i) { return sum[i] + n[i] * sigmoid(g[i]) * share; });
    }
    store<Wide>(job.mixed, row, column, sum);
  });
}

template <typename T>
__global__ void __launch_bounds__(kThreads) mix_backward_kernel(const MixStreamsBackward job) {
  const int64_t row = blockIdx.x;
  const int64_t width = job.mixed.columns;
  const float share = static_cast<float>(width) / static_cast<float>(job.normed.columns);
  for_own_packs(width, [&](int64_t column) {
    const Pack dm = load<T>(job.mixed, row, column);
    for (int64_t own = column; own < job.normed.columns; own += width) {
      const Pack n = load<T>(job.normed, row, own);
      const Pack g = load<T>(job.gates, row, own);
      const Pack open = make_pack([&](int i) { return sigmoid(g[i]); });
      const Pack dn = make_pack([&](int i) { return dm[i] * open[i] * share; });
      store<T>(job.normed_gradient, row, own, dn);
      store<T>(job.gate_gradient, row, own,
               make_pack([&](int i) { return dn[i] * n[i] * (1 - open[i]); }));
    }
  });
}

__device__ float weight_of(const Matrix& logits, int64_t row, int stream) {
  return 2 * sigmoid(*element<float>(logits, row, stream));
}

template <typename Wide>
__global__ void __launch_bounds__(kThreads) inject_kernel(const Inject job) {
  const int64_t row = blockIdx.x;
  const int64_t width = job.branch.columns;
  for_own_packs(width, [&](int64_t column) {
    const Pack b = load<Wide>(job.branch, row, column);
    for (int stream = 0; stream < job.logits.columns; ++stream) {
      const float weight = weight_of(job.logits, row, stream);
      const Pack x = load<Wide>(job.streams, row, stream * width + column);
      store<Wide>(job.output, row, stream * width + column,
                  make_pack([&](int i) { return x[i] + weight * b[i]; }));
    }
  });
}

// The second reading of the token's gradient comes from the cache.
template <typename Wide, typename T>
__global__ void __launch_bounds__(kThreads) inject_backward_kernel(const InjectBackward job) {
  const int64_t row = blockIdx.x;
  const int64_t width = job.branch.columns;
  for_own_packs(width, [&](int64_t column) {
    Pack db{};
    for (int stream = 0; stream < job.logits.columns; ++stream) {
      const float weight = weight_of(job.logits, row, stream);
      const Pack dy = load<T>(job.gradient, row, stream * width + column);
      db = make_pack([&](int i) { return db[i] + weight * dy[i]; });
    }
    store<T>(job.branch_gradient, row, column, db);
  });
  for (int stream = 0; stream < job.logits.columns; ++stream) {
    float overlap = 0;
    for_own_packs(width, [&](int64_t column) {
      overlap += dot(load<T>(job.gradient, row, stream * width + column),
                     load<Wide>(job.branch, row, column));
    });
    overlap = block_sum(overlap);
    const float weight = weight_of(job.logits, row, stream);
    if (threadIdx.x == 0) {
      *element<T>(job.logit_gradient, row, stream) =
          static_cast<T>(overlap * weight * (1 - weight / 2));
    }
  }
}

}  // namespace

void mix_streams(const MixStreams& job, Stream stream) {
  launch("mix_streams", job.mixed.type, job.normed.type, [&]<typename Wide, typename T> {
    mix_kernel<Wide, T><<<job.mixed.rows, kThreads, 0, stream>>>(job);
  });
}

void mix_streams_backward(const MixStreamsBackward& job, Stream stream) {
  launch("mix_streams_backward", job.normed.type,
         [&]<typename T> { mix_backward_kernel<T><<<job.mixed.rows, kThreads, 0, stream>>>(job); });
}

void inject(const Inject& job, Stream stream) {
  launch("inject", job.branch.type, [&]<typename Wide> {
    inject_kernel<Wide><<<job.branch.rows, kThreads, 0, stream>>>(job);
  });
}

void inject_backward(const InjectBackward& job, Stream stream) {
  launch("inject_backward", job.branch.type, job.gradient.type, [&]<typename Wide, typename T> {
    inject_backward_kernel<Wide, T><<<job.branch.rows, kThreads, 0, stream>>>(job);
  });
}

}  // namespace ftune::kernels
