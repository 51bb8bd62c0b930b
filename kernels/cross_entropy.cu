// Log-probabilities of target tokens, from one chunk of the output layer's products.
//
//   z = cap·tanh(scale·x / cap), or scale·x without a cap;   log p = z[target] − log Σ exp z
//   d(log p)/dx[i] = ([i = target] − softmax(z)[i]) · dz/dx
//
// A thread block takes a row. Forward, each thread keeps a running maximum and a sum relative to
// it, so the row is read once; backward, it is read and overwritten. Memory bandwidth is the bound.
#include "kernels/cross_entropy.hpp"
#include "kernels/logits.cuh"

namespace ftune::kernels {
namespace {

template <typename T, bool kCapped>
__global__ void __launch_bounds__(kRowThreads) log_probabilities_kernel(const CrossEntropy job) {
  const int64_t row = blockIdx.x;
  const auto logit_of = [&](float product) {
    return logit<kCapped>(product, job.scale, job.cap).value;
  };
  const auto logit_at = [&](int64_t column) {
    return logit_of(*element<T>(job.products, row, column));
  };

  SumOfExponentials all;
  for_own_columns(
      job.products.columns,
      [&](int64_t column) {
        const Pack x = load<T>(job.products, row, column);
        all.add(make_pack([&](int i) { return logit_of(x[i]); }));
      },
      [&](int64_t column) { all.add(logit_at(column)); });
  all.join();

  if (threadIdx.x == 0) {
    const float log_sum = logf(all.sum);
    job.log_sum_exp[row] = all.peak + log_sum;
    job.log_probabilities[row] = logit_at(job.targets[row]) - all.peak - log_sum;
  }
}

template <typename T, bool kCapped>
__global__ void __launch_bounds__(kRowThreads)
    log_probabilities_backward_kernel(const CrossEntropy job, const float* token_gradients) {
  const int64_t row = blockIdx.x;
  const int64_t target = job.targets[row];
  const float log_normalizer = job.log_sum_exp[row];
  const float upstream = token_gradients[row];
  const auto gradient = [&](float product, int64_t column) {
    const Logit z = logit<kCapped>(product, job.scale, job.cap);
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
    kernel<<<job.products.rows, kRowThreads, 0, stream>>>(job);
  });
}

void log_probabilities_backward(const CrossEntropy& job, const float* token_gradients,
                                Stream stream) {
  launch("log_probabilities_backward", job.products.type, [&]<typename T> {
    const auto kernel = job.cap > 0 ? log_probabilities_backward_kernel<T, true>
                                    : log_probabilities_backward_kernel<T, false>;
    kernel<<<job.products.rows, kRowThreads, 0, stream>>>(job, token_gradients);
  });
}

}  // namespace ftune::kernels
