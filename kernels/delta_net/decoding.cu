// One more token for each sequence: the convolution over the inputs in its recurrent state, then
//
//   u = β·(v − α·Sᵀ·k)        S ← α·S + k·uᵀ        o = Sᵀ·q
//
// A warp takes a few rows of one head's Sᵀ. Reading and writing the states, in fp32, is the bound.
#include "kernels/delta_net/layout.cuh"
#include "kernels/recurrent/convolution.cuh"

namespace ftune::kernels::scan::delta {
namespace {

constexpr int kThreads = 128;
constexpr int kRowsEach = 8;
constexpr int kColumnsEach = kHead / kWarp;

template <typename T>
__global__ void __launch_bounds__(kThreads) advance_kernel(const DeltaNet job) {
  using Floats = Few<float, kColumnsEach>;
  using Elements = Few<T, kColumnsEach>;
  const int sequence = blockIdx.y;
  const int first_output = (blockIdx.x * kThreads + threadIdx.x) / kWarp * kRowsEach;
  const int head = first_output / kHead;
  const int first = first_output % kHead;
  const int column = threadIdx.x % kWarp * kColumnsEach;
  const Heads heads(job.sizes, head);

  const Matrix state{.data = recurrent_state(job, sequence, head), .stride = kHead};
  Floats rows[kRowsEach];
#pragma unroll
  for (int row = 0; row < kRowsEach; ++row) rows[row] = Floats::load(state, first + row, column);
  const Elements q = Elements::load(job.convolved, sequence, heads.query * kHead + column);
  const Elements k = Elements::load(job.convolved, sequence, heads.key * kHead + column);
  const Pack v = load<T>(job.convolved, sequence, heads.value * kHead + first);
  const TokenGates gates = gates_of<T>(job, sequence, head);
  const float alpha = expf(gates.log_alpha);

  Pack output;
  static_assert(kRowsEach == kPack);
#pragma unroll
  for (int row = 0; row < kRowsEach; ++row) {
    float recalled = 0;
#pragma unroll
    for (int i = 0; i < kColumnsEach; ++i) recalled += rows[row][i] * k[i];
    const float update = gates.beta * (v[row] - alpha * lane_sum(recalled));
    float read = 0;
    Floats::store(state, first + row, column, [&](int i) {
      const float next = alpha * rows[row][i] + update * k[i];
      read += next * q[i];
      return next;
    });
    output[row] = lane_sum(read);
  }
  if (column == 0) store<T>(job.scanned, sequence, first_output, output);
}

}  // namespace

void advance(const DeltaNet& job, Stream stream) {
  const dim3 blocks(job.sizes.outputs() / kRowsEach * kWarp / kThreads, job.input.rows);
  launch_in_16_bits(job, [&]<typename T> {
    convolution::start_step<T>(job, stream);
    advance_kernel<T><<<blocks, kThreads, 0, stream>>>(job);
  });
}

}  // namespace ftune::kernels::scan::delta
