// Gated activations: y = f(g)·u, with dg = dy·u·f′(g) and du = dy·f(g).
//
// SiLU and tanh-GELU are both g·σ(z(g)), for z = g and for z = 2·√(2/π)·(g + 0.044715·g³).
// Squared ReLU has no gate: it is f(g) alone, as if u were 1.
// A thread takes one pack of one token. Memory bandwidth is the bound.
#include "kernels/device.cuh"
#include "kernels/gate.hpp"

namespace ftune::kernels {
namespace {

constexpr int kThreads = 128;

struct Curve {
  float value;
  float slope;
};

template <bool kGated>
__device__ Curve activate(Activation activation, float g) {
  if constexpr (!kGated) return g < 0 ? Curve{0, 0} : Curve{g * g, 2 * g};  // NaN stays NaN.
  const float linear = activation == Activation::silu ? 1 : 1.5957691216057308F;
  const float cubic = activation == Activation::silu ? 0 : 0.044715F * linear;
  const float sigmoid = __fdividef(1, 1 + __expf(-g * (linear + cubic * g * g)));
  return {g * sigmoid, sigmoid + g * sigmoid * (1 - sigmoid) * (linear + 3 * cubic * g * g)};
}

// Blocks run along a row first, so that neighbours in time are neighbours in memory.
struct Place {
  __device__ explicit Place(unsigned blocks_each_row)
      : row(blockIdx.x / blocks_each_row),
        column(int64_t{kPack} * (blockIdx.x % blocks_each_row * kThreads + threadIdx.x)) {}

  int64_t row;
  int64_t column;
};

template <typename T, bool kGated>
__device__ Pack load_up(const Gate& job, int64_t row, int64_t column) {
  if constexpr (kGated) return load<T>(job.gate_up, row, job.output.columns + column);
  return make_pack([](int /*i*/) { return 1.0F; });
}

template <typename T, bool kGated>
__global__ void __launch_bounds__(kThreads) gate_kernel(const Gate job, unsigned blocks_each_row) {
  const auto [row, column] = Place(blocks_each_row);
  if (column >= job.output.columns) return;
  const Pack g = load<T>(job.gate_up, row, column);
  const Pack u = load_up<T, kGated>(job, row, column);
  store<T>(job.output, row, column,
           make_pack([&](int i) { return activate<kGated>(job.activation, g[i]).value * u[i]; }));
}

template <typename T, bool kGated>
__global__ void __launch_bounds__(kThreads)
    gate_backward_kernel(const GateBackward job, unsigned blocks_each_row) {
  const auto [row, column] = Place(blocks_each_row);
  const int64_t width = job.output_gradient.columns;
  if (column >= width) return;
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
    dg[i] = dy[i] * u[i] * f.slope;
    du[i] = dy[i] * f.value;
  }
  store<T>(job.forward.output, row, column, y);
  store<T>(job.gate_up_gradient, row, column, dg);
  if constexpr (kGated) store<T>(job.gate_up_gradient, row, width + column, du);
}

unsigned blocks_for_row(const Matrix& output) {
  return static_cast<unsigned>(divide_up(output.columns, int64_t{kPack} * kThreads));
}

}  // namespace

void gate(const Gate& job, Stream stream) {
  const unsigned blocks = blocks_for_row(job.output);
  launch("gate", job.output.type, [&]<typename T> {
    const auto kernel = is_gated(job.activation) ? gate_kernel<T, true> : gate_kernel<T, false>;
    kernel<<<job.output.rows * blocks, kThreads, 0, stream>>>(job, blocks);
  });
}

void gate_backward(const GateBackward& job, Stream stream) {
  const Matrix& output = job.forward.output;
  const unsigned blocks = blocks_for_row(output);
  launch("gate_backward", output.type, [&]<typename T> {
    const auto kernel = is_gated(job.forward.activation) ? gate_backward_kernel<T, true>
                                                         : gate_backward_kernel<T, false>;
    kernel<<<output.rows * blocks, kThreads, 0, stream>>>(job, blocks);
  });
}

}  // namespace ftune::kernels
