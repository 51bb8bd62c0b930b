// One more token for each sequence: the convolution over the inputs in its recurrent state, then
//
//   S ← exp(−Δ · e^a_log)·S + Δ·x·Bᵀ        y = S·C + skip·x
//
// A thread block takes a slice of one head's state, and a warp some rows of that. Reading and
// writing the states, which are fp32, is the bound.
#include "kernels/mamba/elements.cuh"
#include "kernels/recurrent/convolution.cuh"

namespace ftune::kernels::scan {
namespace {

constexpr int kThreads = 128;
constexpr int kRowsEach = kSlice * kWarp / kThreads;

template <typename T>
__global__ void __launch_bounds__(kThreads) advance_kernel(const Mamba job) {
  constexpr int kColumnsEach = widest_mamba_state(sizeof(T) == 4 ? Type::fp32 : Type::bf16) / kWarp;
  const MambaSizes& sizes = job.sizes;
  const int row = blockIdx.y;
  const int slice = blockIdx.x;
  const int head = slice / sizes.head_slices();
  const int group = slice / sizes.group_slices();
  const int lane = threadIdx.x % kWarp;
  const int within_slice = threadIdx.x / kWarp * kRowsEach;
  const int first = slice % sizes.head_slices() * kSlice + within_slice;
  const auto convolved = [&](int column) { return Few<T, 1>::load(job.convolved, row, column)[0]; };

  auto* const own = element<float>(job.recurrent_states, job.slots[row],
                                   (sizes.taps - 1) * sizes.channels() +
                                       (head * sizes.head_size + first) * sizes.state_size + lane);
  const auto exists = [&](int p, int n) {
    return first + p < sizes.head_size && n * kWarp + lane < sizes.state_size;
  };
  float state[kRowsEach][kColumnsEach];
  float x[kRowsEach];
#pragma unroll
  for (int p = 0; p < kRowsEach; ++p) {
    x[p] = convolved(slice * kSlice + within_slice + p);
#pragma unroll
    for (int n = 0; n < kColumnsEach; ++n)
      state[p][n] = exists(p, n) ? own[p * sizes.state_size + n * kWarp] : 0;
  }
  float b[kColumnsEach];
  float c[kColumnsEach];
#pragma unroll
  for (int n = 0; n < kColumnsEach; ++n) {
    b[n] = convolved(column_of_b(sizes, group) + n * kWarp + lane);
    c[n] = convolved(column_of_c(sizes, group) + n * kWarp + lane);
  }

  const float step = step_of<T>(job, row, head).size;
  const float kept = expf(step * rate_of<T>(job, head));
  const float skip = weight_at<T>(job.weights.skip, head);
#pragma unroll
  for (int p = 0; p < kRowsEach; ++p) {
    float y = 0;
#pragma unroll
    for (int n = 0; n < kColumnsEach; ++n) {
      const float next = kept * state[p][n] + step * x[p] * b[n];
      if (exists(p, n)) own[p * sizes.state_size + n * kWarp] = next;
      y += next * c[n];
    }
    y = lane_sum(y) + skip * x[p];
    if (lane == 0)
      *element<T>(job.scanned, row, slice * kSlice + within_slice + p) = static_cast<T>(y);
  }
}

}  // namespace

void advance(const Mamba& job, Stream stream) {
  const dim3 by_slice(job.sizes.padded_outputs() / kSlice, job.input.rows);
  launch("mamba's decoding step", job.input.type, [&]<typename T> {
    convolution::start_step<T>(job, stream);
    advance_kernel<T><<<by_slice, kThreads, 0, stream>>>(job);
  });
}

}  // namespace ftune::kernels::scan
