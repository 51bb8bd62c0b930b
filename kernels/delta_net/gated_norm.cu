// Each head's RMSNorm, and then the output gate: y = n·w·SiLU(z) or n·w·σ(z), where
// n = x / rms(x). The scan leaves the queries' factor of 1 / √128 to this stage, so that O stays
// well within fp16's range.
//
// Half a warp takes one head of one key, and then every n-th. Memory bandwidth is the bound.
#include "kernels/delta_net/layout.cuh"
#include "kernels/store_whole.cuh"

namespace ftune::kernels::scan::delta {
namespace {

constexpr int kLanesEach = kHead / kPack;
constexpr int kThreads = kDeltaNormRowsAtOnce * kLanesEach;
constexpr float kQueryScale = 0.08838834764831845F;

// A parent's key has no row of its own in a child, and gets −1.
__device__ int64_t own_row(const Recurrent& job, int key) {
  if (job.sources == nullptr) return key;
  const Chunk chunk = first_chunk(
      job, last_segment_with(job, [&](int segment) { return job.key_starts[segment] <= key; }));
  return key >= chunk.own ? key + chunk.to_row : -1;
}

__device__ float opening(const DeltaNet& job, float z) {
  return sigmoid(z) * (job.sigmoid_gate ? 1 : z);
}

__device__ float opening_derivative(const DeltaNet& job, float z) {
  const float s = sigmoid(z);
  return s * (job.sigmoid_gate ? 1 - s : 1 + z * (1 - s));
}

// One pack of one head. Past the last key it has zeros, and takes part only in the sums.
template <typename T>
struct Normed {
  __device__ Normed(const DeltaNet& job, int64_t item)
      : key(item / job.sizes.value_heads),
        column(item % job.sizes.value_heads * kHead + threadIdx.x % kLanesEach * kPack),
        row(key < job.scanned.rows ? own_row(job, key) : -1) {
    if (row >= 0) {
      values = load<T>(job.scanned, key, column);
      gate = load<T>(job.input, row, column);
    }
    const float mean = lane_sum(dot(values, values), kLanesEach) / kHead;
    scale = kQueryScale * rsqrtf(kQueryScale * kQueryScale * mean + job.epsilon);
    values = make_pack([&](int i) { return values[i] * scale; });
  }

  __device__ void write_output(const DeltaNet& job, const Pack& weight) const {
    if (row < 0 || job.output.data == nullptr) return;
    store_whole<T>(job.output, row, column,
                   make_pack([&](int i) { return values[i] * weight[i] * opening(job, gate[i]); }));
  }

  int64_t key;
  int64_t column;
  int64_t row;
  Pack values{};
  Pack gate{};
  float scale;
};

__device__ int64_t first_item() { return (block_from_end() * kThreads + threadIdx.x) / kLanesEach; }

constexpr int64_t items_of(const DeltaNet& job) { return job.scanned.rows * job.sizes.value_heads; }

template <typename T>
__device__ Pack own_weights(const DeltaNet& job) {
  return load<T>({const_cast<void*>(job.weights.norm)}, 0, threadIdx.x % kLanesEach * kPack);
}

template <typename T>
__global__ void __launch_bounds__(kThreads) forward_kernel(const DeltaNet job) {
  Normed<T>(job, first_item()).write_output(job, own_weights<T>(job));
}

template <typename T>
__global__ void __launch_bounds__(kThreads) backward_kernel(const DeltaNetBackward job) {
  const Pack weight = own_weights<T>(job);
  Pack of_weight{};
  for (int64_t skipped = 0; skipped < items_of(job); skipped += gridDim.x * kDeltaNormRowsAtOnce) {
    const Normed<T> head(job, skipped + first_item());
    const Pack& n = head.values;
    const Pack dy = head.row >= 0 ? load<T>(job.output_gradient, head.row, head.column) : Pack{};
    head.write_output(job, weight);
    const Pack gated = make_pack([&](int i) { return dy[i] * opening(job, head.gate[i]); });
    of_weight = make_pack([&](int i) { return of_weight[i] + gated[i] * n[i]; });
    const Pack dn = make_pack([&](int i) { return gated[i] * weight[i]; });
    const float along = lane_sum(dot(dn, n), kLanesEach) / kHead;
    if (head.key >= job.scanned.rows) continue;
    store_whole<T>(job.scanned, head.key, head.column, make_pack([&](int i) {
                     return head.row < 0 ? 0 : head.scale * (dn[i] - n[i] * along);
                   }));
    if (head.row < 0) continue;
    store_whole<T>(job.gate_gradient, head.row, head.column, make_pack([&](int i) {
                     return dy[i] * n[i] * weight[i] * opening_derivative(job, head.gate[i]);
                   }));
  }
  if (job.partials.norm == nullptr) return;
  store_whole<float>({.data = job.partials.norm, .stride = kHead}, first_item(),
                     threadIdx.x % kLanesEach * kPack, of_weight);
}

}  // namespace

void gated_norm(const DeltaNet& job, Stream stream) {
  const int64_t blocks = divide_up(items_of(job), kDeltaNormRowsAtOnce);
  launch_in_16_bits(job,
                    [&]<typename T> { forward_kernel<T><<<blocks, kThreads, 0, stream>>>(job); });
}

void gated_norm_backward(const DeltaNetBackward& job, Stream stream) {
  const int64_t rows = job.partials.norm != nullptr ? job.norm_rows : items_of(job);
  const int64_t blocks = divide_up(rows, kDeltaNormRowsAtOnce);
  launch_in_16_bits(job,
                    [&]<typename T> { backward_kernel<T><<<blocks, kThreads, 0, stream>>>(job); });
}

}  // namespace ftune::kernels::scan::delta
