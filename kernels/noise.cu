// Initial weights and noise, from the generator in random.hpp: the same as on the CPU.
// A thread block takes a row. The generator's 64-bit multiplications are the bound.
#include "kernels/device.cuh"
#include "kernels/noise.hpp"
#include "kernels/random.hpp"

namespace ftune::kernels {
namespace {

constexpr int kThreads = 256;

template <typename T>
__global__ void fill_uniform_kernel(const Matrix output, std::uint64_t key, float bound) {
  const int64_t row = blockIdx.x;
  for (int64_t column = threadIdx.x; column < output.columns; column += kThreads) {
    const float unit = random_unit(key, row * output.columns + column);
    *element<T>(output, row, column) = static_cast<T>(bound * (2 * unit - 1));
  }
}

template <typename T>
__global__ void add_noise_kernel(const AddNoise job) {
  const int64_t row = blockIdx.x;
  const std::uint64_t key = random_bits(job.key, job.row_keys[row]);
  for (int64_t column = threadIdx.x; column < job.rows.columns; column += kThreads) {
    const float x = *element<T>(job.rows, row, column);
    const float noise = job.bounds[row] * (2 * random_unit(key, column) - 1);
    *element<T>(job.rows, row, column) = static_cast<T>(x + noise);
  }
}

}  // namespace

void fill_uniform(const Matrix& output, std::uint64_t key, float bound, Stream stream) {
  launch("fill_uniform", output.type, [&]<typename T> {
    fill_uniform_kernel<T><<<output.rows, kThreads, 0, stream>>>(output, key, bound);
  });
}

void add_noise(const AddNoise& job, Stream stream) {
  launch("add_noise", job.rows.type,
         [&]<typename T> { add_noise_kernel<T><<<job.rows.rows, kThreads, 0, stream>>>(job); });
}

}  // namespace ftune::kernels
