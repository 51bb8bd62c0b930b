// The residual addition and RMSNorm in one pass.
//
//   forward:   x = residual + branch,  r = (mean(x²) + ε)^-½,  y = x·r·w
//   backward:  g = dy·w,  dx += r·(g − x·r²·mean(g·x)),  dw = Σ over tokens of dy·x·r
//
// A thread block takes a token and keeps its row in registers, two packs a thread, so each element
// is read once and written once: memory bandwidth is the bound. For dw, a thread block takes every
// n-th token and writes its own row of partial sums.
#include "kernels/fp8/codes.cuh"
#include "kernels/mixed.cuh"
#include "kernels/norm.hpp"
#include "kernels/overlap.cuh"
#include "kernels/row_packs.cuh"

namespace ftune::kernels {
namespace {

template <typename T, typename Job>
__device__ Pack load_weight(const Job& job, int64_t column) {
  const Pack stored = load<T>(job.weight, 0, column);
  return make_pack([&](int i) { return stored[i] + job.offset; });
}

template <typename Wide, typename T, bool kQuantizes>
__global__ void __launch_bounds__(kMostThreads) add_norm_kernel(const AddNorm job) {
  const int64_t row = block_from_end();
  const int64_t width = job.residual.columns;
  admit_next_kernel();
  if (row == 0)
    for_own_packs(
        width, [&](int /*slot*/, int64_t column) { prefetch(element<T>(job.weight, 0, column)); });
  await_earlier_kernels();

  Fetched<Wide> residuals[kPacksEach];
  Fetched<Wide> branches[kPacksEach];
  for_own_packs(width, [&](int slot, int64_t column) {
    residuals[slot] = {job.residual, row, column};
    if (job.branch.data != nullptr) branches[slot] = {job.branch, row, column};
  });

  Pack x[kPacksEach];
  float squares = 0;
  for_own_packs(width, [&](int slot, int64_t /*column*/) {
    x[slot] = residuals[slot].values();
    if (job.branch.data != nullptr) {
      // Rounded as it is stored, because that is what the backward pass will see.
      const Pack branch = branches[slot].values();
      x[slot] = make_pack([&](int i) { return float{static_cast<Wide>(x[slot][i] + branch[i])}; });
    }
    squares += dot(x[slot], x[slot]);
  });

  const float r = rsqrtf(block_sum(squares) / static_cast<float>(width) + job.epsilon);
  for_own_packs(width, [&](int slot, int64_t column) {
    const Pack w = load_weight<T>(job, column);
    if (job.branch.data != nullptr) store<Wide>(job.sum, row, column, x[slot]);
    x[slot] = make_pack([&](int i) { return x[slot][i] * r * w[i]; });
    store_either<Wide, T>(job.normed, row, column, x[slot]);
  });

  if constexpr (kQuantizes) {
    RowQuantizer<T> quantizer(job.quantized, row);
    for_own_packs(width, [&](int slot, int64_t /*column*/) { quantizer.see(x[slot]); });
    quantizer.settle();
    for_own_packs(width, [&](int slot, int64_t column) {
      quantizer.write(column, make_pack([&](int i) { return float{static_cast<T>(x[slot][i])}; }));
    });
  }
}

template <typename Wide, typename T, bool kTrained>
__global__ void __launch_bounds__(kMostThreads)
    add_norm_backward_kernel(const AddNormBackward job) {
  const int64_t width = job.sum.columns;
  Pack dw[kPacksEach] = {};

  for (int64_t row = block_from_end(); row < job.sum.rows; row += gridDim.x) {
    Fetched<Wide> sums[kPacksEach];
    FetchedEither<Wide, T> normed_gradients[kPacksEach];
    for_own_packs(width, [&](int slot, int64_t column) {
      sums[slot] = {job.sum, row, column};
      normed_gradients[slot] = {job.normed_gradient, row, column};
      prefetch(element_of_either<Wide, T>(job.sum_gradient, row, column));
    });

    float squares = 0;
    float overlap = 0;
    for_own_packs(width, [&](int slot, int64_t column) {
      const Pack x = sums[slot].values();
      const Pack dy = normed_gradients[slot].values();
      const Pack w = load_weight<T>(job, column);
      squares += dot(x, x);
      overlap += dot(x, make_pack([&](int i) { return dy[i] * w[i]; }));
    });

    const float r = rsqrtf(block_sum(squares) / static_cast<float>(width) + job.epsilon);
    const float along_x = block_sum(overlap) / static_cast<float>(width) * r * r;
    for_own_packs(width, [&](int slot, int64_t column) {
      const Pack x = sums[slot].values();
      const Pack dy = normed_gradients[slot].values();
      const Pack w = load_weight<T>(job, column);
      const Pack dx = load_either<Wide, T>(job.sum_gradient, row, column);
      store_either<Wide, T>(job.sum_gradient, row, column, make_pack([&](int i) {
                              return dx[i] + r * (dy[i] * w[i] - x[i] * along_x);
                            }));
      if (job.normed.data != nullptr)
        store<T>(job.normed, row, column, make_pack([&](int i) { return x[i] * r * w[i]; }));
      if constexpr (kTrained) {
        dw[slot] = make_pack([&](int i) { return dw[slot][i] + dy[i] * x[i] * r; });
      }
    });
  }

  if constexpr (kTrained) {
    for_own_packs(width, [&](int slot, int64_t column) {
      store<float>(job.weight_partials, block_from_end(), column, dw[slot]);
    });
  }
}

}  // namespace

void add_norm(const AddNorm& job, Stream stream) {
  launch("add_norm", job.residual.type, job.weight.type, [&]<typename Wide, typename T> {
    const auto kernel = job.quantized.codes != nullptr ? add_norm_kernel<Wide, T, true>
                                                       : add_norm_kernel<Wide, T, false>;
    start_overlapping(kernel, {dim3(job.residual.rows), dim3(threads_for(job.residual.columns))},
                      stream, job);
  });
}

void add_norm_backward(const AddNormBackward& job, Stream stream) {
  const int threads = threads_for(job.sum.columns);
  launch("add_norm_backward", job.sum.type, job.weight.type, [&]<typename Wide, typename T> {
    if (job.weight_partials.data != nullptr) {
      add_norm_backward_kernel<Wide, T, true>
          <<<job.weight_partials.rows, threads, 0, stream>>>(job);
    } else {
      add_norm_backward_kernel<Wide, T, false><<<job.sum.rows, threads, 0, stream>>>(job);
    }
  });
}

}  // namespace ftune::kernels
