// Attention's output gate: y = x·σ(g), with dx = dy·σ(g) and dg = dy·y·(1 − σ(g)).
//
// A thread takes one pack of one token. Memory bandwidth is the bound.
#include "kernels/device.cuh"
#include "kernels/output_gate.hpp"

namespace ftune::kernels {
namespace {

constexpr int kThreads = 128;

template <typename T>
__global__ void __launch_bounds__(kThreads) output_gate_kernel(const OutputGate job) {
  const int64_t row = blockIdx.x;
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kPack;
  if (column >= job.values.columns) return;
  const int head = column / job.values.head_size;
  const int offset = column % job.values.head_size;
  const auto read = [&](const HeadMatrix& from) {
    return load<T>(from, row, from.place_of(head, offset));
  };
  const auto write = [&](const HeadMatrix& to, auto function) {
    store<T>(to, row, to.place_of(head, offset), make_pack(function));
  };

  const Pack x = read(job.values);
  const Pack g = read(job.gates);
  const Pack open = make_pack([&](int i) { return __fdividef(1, 1 + __expf(-g[i])); });
  write(job.output, [&](int i) { return x[i] * open[i]; });
  if (job.gradient.data == nullptr) return;
  const Pack dy = read(job.gradient);
  write(job.gradient, [&](int i) { return dy[i] * open[i]; });
  write(job.gate_gradient, [&](int i) { return dy[i] * x[i] * open[i] * (1 - open[i]); });
}

}  // namespace

void output_gate(const OutputGate& job, Stream stream) {
  const dim3 blocks(job.values.rows, divide_up(job.values.columns, int64_t{kPack} * kThreads));
  launch("output_gate", job.values.type,
         [&]<typename T> { output_gate_kernel<T><<<blocks, kThreads, 0, stream>>>(job); });
}

}  // namespace ftune::kernels
