// Dropout on its own, for the cards, types and ranks that kernels/low_rank/ doesn't take.
// A thread block takes a row, and a thread a pack at a time. Memory bandwidth is the bound.
#include "kernels/device.cuh"
#include "kernels/dropout.hpp"

namespace ftune::kernels {
namespace {

constexpr int kThreads = 128;

template <typename T>
__global__ void __launch_bounds__(kThreads) dropout_kernel(const __grid_constant__ Dropout job) {
  const int64_t row = blockIdx.x;
  const int64_t width = job.input.columns;
  for (int column = threadIdx.x * kPack; column < width; column += kThreads * kPack) {
    const auto read = [&](const Matrix& matrix) {
      if (job.packed) return load<T>(matrix, row, column);
      return make_pack([&](int i) {
        return column + i < width ? static_cast<float>(*element<T>(matrix, row, column + i)) : 0.0F;
      });
    };
    const Pack input = read(job.input);
    const Pack before = job.keep == 0 ? Pack{} : read(job.output);
    const Verdicts verdicts = job.of_pack(row, column / kPack);
    const Pack output = make_pack([&](int i) {
      return (verdicts.keeps(i) ? job.scale * input[i] : 0.0F) + job.keep * before[i];
    });
    if (job.packed) {
      store<T>(job.output, row, column, output);
      continue;
    }
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (column + i < width) *element<T>(job.output, row, column + i) = static_cast<T>(output[i]);
    }
  }
}

}  // namespace

void dropout(const Dropout& job, Stream stream) {
  launch("dropout", job.input.type,
         [&]<typename T> { dropout_kernel<T><<<job.input.rows, kThreads, 0, stream>>>(job); });
}

}  // namespace ftune::kernels
