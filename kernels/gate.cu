// Gated activations: y = f(g)·u, with dg = dy·u·f′(g) and du = dy·f(g).
//
// Squared ReLU has no gate: it is f(g) alone, as if u were 1.
// A thread takes one pack of one token. Memory bandwidth is the bound. To write FP8 as well, a
// thread block takes a whole token, and holds it in shared memory until its scale is known.
#include "kernels/activation.cuh"
#include "kernels/fp8/codes.cuh"
#include "kernels/gate.hpp"

namespace ftune::kernels {
namespace {

constexpr int kThreads = 128;
constexpr int kRowsAtOnce = 2;  // On a multiprocessor, so that one reads while another writes.

// Thread blocks run along a row first, so that neighbours in time are neighbours in memory.
struct Place {
  __device__ explicit Place(unsigned blocks_each_row)
      : row(blockIdx.x / blocks_each_row),
        column(int64_t{kPack} * (blockIdx.x % blocks_each_row * kThreads + threadIdx.x)) {}

  int64_t row;
  int64_t column;
};

template <typename T, bool kGated>
__device__ Pack load_up(const Gate& job, int64_t row, int64_t column) {
  if constexpr (kGated) return load<T>(job.gate_up, row, job.gate_up.columns / 2 + column);
  return make_pack([](int /*i*/) { return 1.0F; });
}

// These two do one pack. They also give `stored(column, pack)` what goes on to the next product.
template <typename T, bool kGated, typename Stored>
__device__ void forward(const Gate& job, int64_t row, int64_t column, Stored stored) {
  const Pack g = load<T>(job.gate_up, row, column);
  const Pack u = load_up<T, kGated>(job, row, column);
  const Pack y =
      make_pack([&](int i) { return activate<kGated>(job.activation, g[i]).value * u[i]; });
  store<T>(job.output, row, column, y);
  stored(column, y);
}

template <typename T, bool kGated, typename Stored>
__device__ void backward(const GateBackward& job, int64_t row, int64_t column, Stored stored) {
  const int64_t width = job.output_gradient.columns;
  const Pack g = load<T>(job.forward.gate_up, row, column);
  const Pack u = load_up<T, kGated>(job.forward, row, column);
  const Pack dy = load<T>(job.output_gradient, row, column);
  Pack y;
  Pack dg;
  Pack du;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const Curve f = activate<kGated>(job.forward.activation, g[i]);
    y[i] = f.value * u[i];
    dg[i] = dy[i] * u[i] * f.derivative;
    du[i] = dy[i] * f.value;
  }
  if (job.forward.output.data != nullptr) store<T>(job.forward.output, row, column, y);
  store<T>(job.gate_up_gradient, row, column, dg);
  stored(column, dg);
  if constexpr (kGated) {
    store<T>(job.gate_up_gradient, row, width + column, du);
    stored(width + column, du);
  }
}

template <typename T, bool kGated>
__global__ void __launch_bounds__(kThreads) gate_kernel(const Gate job, unsigned blocks_each_row) {
  const auto [row, column] = Place(blocks_each_row);
  if (column < job.output.columns) forward<T, kGated>(job, row, column, [](auto...) {});
}

template <typename T, bool kGated>
__global__ void __launch_bounds__(kThreads)
    gate_backward_kernel(const GateBackward job, unsigned blocks_each_row) {
  const auto [row, column] = Place(blocks_each_row);
  if (column < job.output_gradient.columns) backward<T, kGated>(job, row, column, [](auto...) {});
}

// Calls `make(column, stored)` along this thread block's row, and quantizes what that stores.
template <typename T, typename Make>
__device__ void make_and_quantize(int64_t width, const Fp8& into, Make make) {
  extern __shared__ uint4 row[];
  const Matrix held{row};
  RowQuantizer<T> quantizer(into, blockIdx.x);
  along_row(width, [&](int own) {
    make(own, [&](int64_t column, const Pack& pack) {
      store<T>(held, 0, column, pack);
      quantizer.see(pack);
    });
  });
  quantizer.settle_and_write(held, 0);
}

template <typename T, bool kGated>
__global__ void __launch_bounds__(kMostRowThreads, kRowsAtOnce)
    gate_to_fp8_kernel(const __grid_constant__ Gate job) {
  make_and_quantize<T>(job.output.columns, job.quantized, [&](int column, auto stored) {
    forward<T, kGated>(job, blockIdx.x, column, stored);
  });
}

template <typename T, bool kGated>
__global__ void __launch_bounds__(kMostRowThreads, kRowsAtOnce)
    gate_backward_to_fp8_kernel(const __grid_constant__ GateBackward job) {
  make_and_quantize<T>(
      job.output_gradient.columns, job.quantized_gradient,
      [&](int column, auto stored) { backward<T, kGated>(job, blockIdx.x, column, stored); });
}

// Starts one of these two, unless no codes are wanted or shared memory can't hold a row.
template <typename T, typename Job>
bool start_quantizing(void (*kernel)(Job), const Job& job, const Fp8& into, Stream stream) {
  if (into.codes == nullptr) return false;
  const int bytes = static_cast<int>(into.columns * sizeof(T));
  if (cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes) !=
      cudaSuccess) {
    cudaGetLastError();
    return false;
  }
  kernel<<<into.rows, row_threads(into.columns), bytes, stream>>>(job);
  return true;
}

unsigned blocks_for_row(const Matrix& output) {
  return static_cast<unsigned>(divide_up(output.columns, int64_t{kPack} * kThreads));
}

}  // namespace

void gate(const Gate& job, Stream stream) {
  if (job.activation == Activation::clamped_swiglu) return clamped_swiglu({job}, stream);
  const unsigned blocks = blocks_for_row(job.output);
  const bool gated = is_gated(job.activation);
  launch("gate", job.output.type, [&]<typename T> {
    const auto fused = gated ? gate_to_fp8_kernel<T, true> : gate_to_fp8_kernel<T, false>;
    if (start_quantizing<T>(fused, job, job.quantized, stream)) return;
    const auto kernel = gated ? gate_kernel<T, true> : gate_kernel<T, false>;
    kernel<<<job.output.rows * blocks, kThreads, 0, stream>>>(job, blocks);
    if (job.quantized.codes != nullptr) quantize_rows(job.output, job.quantized, stream);
  });
}

void gate_backward(const GateBackward& job, Stream stream) {
  if (job.forward.activation == Activation::clamped_swiglu) return clamped_swiglu(job, stream);
  const Matrix& output = job.output_gradient;
  const Fp8& quantized = job.quantized_gradient;
  const unsigned blocks = blocks_for_row(output);
  const bool gated = is_gated(job.forward.activation);
  launch("gate_backward", output.type, [&]<typename T> {
    const auto fused =
        gated ? gate_backward_to_fp8_kernel<T, true> : gate_backward_to_fp8_kernel<T, false>;
    if (start_quantizing<T>(fused, job, quantized, stream)) return;
    const auto kernel = gated ? gate_backward_kernel<T, true> : gate_backward_kernel<T, false>;
    kernel<<<output.rows * blocks, kThreads, 0, stream>>>(job, blocks);
    if (quantized.codes != nullptr) quantize_rows(job.gate_up_gradient, quantized, stream);
  });
}

}  // namespace ftune::kernels
