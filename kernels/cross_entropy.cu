// Log-probabilities of target tokens, from one chunk of the output layer's products.
//
//   z = cap·tanh(scale·x / cap), or scale·x without a cap;   log p = z[target] − log Σ exp z
//   d(log p)/dx[i] = ([i = target] − softmax(z)[i]) · dz/dx
//
// A thread block takes a row. Forward, each thread keeps a running maximum and a sum relative to
// it, so the row is read once; backward, it is read and overwritten. Memory bandwidth is the bound.
#include <cfloat>

#include "kernels/cross_entropy.hpp"
#include "kernels/device.cuh"

namespace ftune::kernels {
namespace {

constexpr int kThreads = 512;

struct Logit {
  float value;
  float derivative;
};

template <bool kCapped>
__device__ Logit logit(const CrossEntropy& job, float product) {
  if constexpr (!kCapped) return {product * job.scale, job.scale};
  const float bent = tanhf(product * job.scale / job.cap);
  return {job.cap * bent, job.scale * (1 - bent * bent)};
}

// Calls `whole(column)` for this thread's packs, and `single(column)` for its share of the fewer
// than kPack elements after the last pack.
template <typename Whole, typename Single>
__device__ void for_own_columns(int64_t columns, Whole whole, Single single) {
  const int64_t packed = columns / kPack * kPack;
#pragma unroll 2
  for (int64_t column = int64_t{kPack} * threadIdx.x; column < packed;
       column += int64_t{kPack} * kThreads) {
    whole(column);
  }
  if (packed + threadIdx.x < columns) single(packed + threadIdx.x);
}

template <typename T, bool kCapped>
__global__ void __launch_bounds__(kThreads) log_probabilities_kernel(const CrossEntropy job) {
  const int64_t row = blockIdx.x;
  const auto logit_at = [&](int64_t column) {
    return logit<kCapped>(job, *element<T>(job.products, row, column)).value;
  };

  float peak = -FLT_MAX;
  float sum = 0;
  const auto raise_peak = [&](float to) {
    sum *= __expf(peak - to);
    peak = to;
  };
  for_own_columns(
      job.products.columns,
      [&](int64_t column) {
        const Pack x = load<T>(job.products, row, column);
        const Pack z = make_pack([&](int i) { return logit<kCapped>(job, x[i]).value; });
        float highest = peak;
        for (const float z_i : z.values) highest = fmaxf(highest, z_i);
        raise_peak(highest);
        for (const float z_i : z.values) sum += __expf(z_i - peak);
      },
      [&](int64_t column) {
        const float z = logit_at(column);
        raise_peak(fmaxf(peak, z));
        sum += __expf(z - peak);
      });

  raise_peak(block_reduce(peak, -FLT_MAX, [](float a, float b) { return fmaxf(a, b); }));
  const float log_sum = logf(block_sum(sum));
  if (threadIdx.x == 0) {
    job.log_sum_exp[row] = peak + log_sum;
    job.log_probabilities[row] = logit_at(job.targets[row]) - peak - log_sum;
  }
}

template <typename T, bool kCapped>
__global__ void __launch_bounds__(kThreads)
    log_probabilities_backward_kernel(const CrossEntropy job, const float* token_gradients) {
  const int64_t row = blockIdx.x;
  const int64_t target = job.targets[row];
  const float log_normalizer = job.log_sum_exp[row];
  const float upstream = token_gradients[row];
  const auto gradient = [&](float product, int64_t column) {
    const Logit z = logit<kCapped>(job, product);
    return upstream * z.derivative *
           ((column == target ? 1.0F : 0.0F) - __expf(z.value - log_normalizer));
  };

  for_own_columns(
      job.products.columns,
      [&](int64_t column) {
        const Pack x = load<T>(job.products, row, column);
        store<T>(job.products, row, column,
                 make_pack([&](int i) { return gradient(x[i], column + i); }));
      },
      [&](int64_t column) {
        T& x = *element<T>(job.products, row, column);
        x = static_cast<T>(gradient(x, column));
      });
}

}  // namespace

void log_probabilities(const CrossEntropy& job, Stream stream) {
  launch("log_probabilities", job.products.type, [&]<typename T> {
    const auto kernel =
        job.cap > 0 ? log_probabilities_kernel<T, true> : log_probabilities_kernel<T, false>;
    kernel<<<job.products.rows, kThreads, 0, stream>>>(job);
  });
}

void log_probabilities_backward(const CrossEntropy& job, const float* token_gradients,
                                Stream stream) {
  launch("log_probabilities_backward", job.products.type, [&]<typename T> {
    const auto kernel = job.cap > 0 ? log_probabilities_backward_kernel<T, true>
                                    : log_probabilities_backward_kernel<T, false>;
    kernel<<<job.products.rows, kThreads, 0, stream>>>(job, token_gradients);
  });
}

}  // namespace ftune::kernels
