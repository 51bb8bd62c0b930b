// The residual addition and LayerNorm in one pass.
//
//   forward:   x = residual + branch,  r = (variance(x) + ε)^-½,  u = (x − mean(x))·r,  y = u·w + b
//   backward:  g = dy·w,  dx += r·(g − mean(g) − u·mean(g·u)),  dw = Σ dy·u,  db = Σ dy
//
// A thread block takes a token and keeps its row in registers, so each element is read once and
// written once: memory bandwidth is the bound. For the sums over tokens, a thread block takes every
// n-th token and writes its own rows of partial sums.
#include <algorithm>

#include "kernels/layer_norm.hpp"
#include "kernels/mixed.cuh"
#include "kernels/row_packs.cuh"

namespace ftune::kernels {
namespace {

using Row = Pack[kPacksEach];

// The mean over the row of `term(slot, i)`.
template <typename Term>
__device__ float row_mean(int64_t width, Term term) {
  float sum = 0;
  for_own_packs(width, [&](int slot, int64_t /*column*/) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum += term(slot, i);
  });
  return block_sum(sum) / static_cast<float>(width);
}

// x becomes u. Returns r.
__device__ float normalize(Row& x, int64_t width, float epsilon) {
  const float mean = row_mean(width, [&](int slot, int i) { return x[slot][i]; });
  const float variance =
      row_mean(width, [&](int slot, int i) { return (x[slot][i] - mean) * (x[slot][i] - mean); });
  const float r = rsqrtf(variance + epsilon);
  for_own_packs(width, [&](int slot, int64_t /*column*/) {
    x[slot] = make_pack([&](int i) { return (x[slot][i] - mean) * r; });
  });
  return r;
}

template <typename Wide, typename T>
__global__ void __launch_bounds__(kMostThreads) add_layer_norm_kernel(const AddLayerNorm job) {
  const int64_t row = block_from_end();
  const int64_t width = job.residual.columns;
  Fetched<Wide> residuals[kPacksEach];
  FetchedEither<Wide, T> branches[kPacksEach];
  for_own_packs(width, [&](int slot, int64_t column) {
    residuals[slot] = {job.residual, row, column};
    if (job.branch.data != nullptr) branches[slot] = {job.branch, row, column};
  });

  Row x;
  for_own_packs(width, [&](int slot, int64_t column) {
    x[slot] = residuals[slot].values();
    if (job.branch.data == nullptr) return;
    // Rounded as it is stored, because that is what the backward pass will see.
    const Pack branch = branches[slot].values();
    x[slot] = make_pack([&](int i) { return float{static_cast<Wide>(x[slot][i] + branch[i])}; });
    store<Wide>(job.sum, row, column, x[slot]);
  });

  normalize(x, width, job.epsilon);
  for_own_packs(width, [&](int slot, int64_t column) {
    const Pack w = load<T>(job.weight, 0, column);
    const Pack b = load<T>(job.bias, 0, column);
    store_either<Wide, T>(job.normed, row, column,
                          make_pack([&](int i) { return x[slot][i] * w[i] + b[i]; }));
  });
}

template <typename Wide, typename T, bool kTrained>
__global__ void __launch_bounds__(kMostThreads)
    add_layer_norm_backward_kernel(const AddLayerNormBackward job) {
  const int64_t width = job.sum.columns;
  Row dw = {};
  Row db = {};

  for (int64_t row = blockIdx.x; row < job.sum.rows; row += gridDim.x) {
    Row u;
    for_own_packs(width,
                  [&](int slot, int64_t column) { u[slot] = load<Wide>(job.sum, row, column); });
    const float r = normalize(u, width, job.epsilon);

    Row g;
    for_own_packs(width, [&](int slot, int64_t column) {
      const Pack dy = load_either<Wide, T>(job.normed_gradient, row, column);
      const Pack w = load<T>(job.weight, 0, column);
      g[slot] = make_pack([&](int i) { return dy[i] * w[i]; });
      if constexpr (kTrained) {
        dw[slot] = make_pack([&](int i) { return dw[slot][i] + dy[i] * u[slot][i]; });
        db[slot] = make_pack([&](int i) { return db[slot][i] + dy[i]; });
      }
    });

    const float mean = row_mean(width, [&](int slot, int i) { return g[slot][i]; });
    const float along_u = row_mean(width, [&](int slot, int i) { return g[slot][i] * u[slot][i]; });
    for_own_packs(width, [&](int slot, int64_t column) {
      const Pack dx = load_either<Wide, T>(job.sum_gradient, row, column);
      store_either<Wide, T>(job.sum_gradient, row, column, make_pack([&](int i) {
                              return dx[i] + r * (g[slot][i] - mean - u[slot][i] * along_u);
                            }));
    });
  }

  if constexpr (kTrained) {
    for_own_packs(width, [&](int slot, int64_t column) {
      if (job.weight_partials.data != nullptr)
        store<float>(job.weight_partials, blockIdx.x, column, dw[slot]);
      if (job.bias_partials.data != nullptr)
        store<float>(job.bias_partials, blockIdx.x, column, db[slot]);
    });
  }
}

}  // namespace

void add_layer_norm(const AddLayerNorm& job, Stream stream) {
  const int threads = threads_for(job.residual.columns);
  launch("add_layer_norm", job.residual.type, job.weight.type, [&]<typename Wide, typename T> {
    add_layer_norm_kernel<Wide, T><<<job.residual.rows, threads, 0, stream>>>(job);
  });
}

void add_layer_norm_backward(const AddLayerNormBackward& job, Stream stream) {
  const int threads = threads_for(job.sum.columns);
  const int64_t partials = std::max(job.weight_partials.rows, job.bias_partials.rows);
  launch("add_layer_norm_backward", job.sum.type, job.weight.type, [&]<typename Wide, typename T> {
    if (partials > 0) {
      add_layer_norm_backward_kernel<Wide, T, true><<<partials, threads, 0, stream>>>(job);
    } else {
      add_layer_norm_backward_kernel<Wide, T, false><<<job.sum.rows, threads, 0, stream>>>(job);
    }
  });
}

}  // namespace ftune::kernels
