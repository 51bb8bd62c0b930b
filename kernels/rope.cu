// The per-head RMSNorm of queries or keys, if there is one, and RoPE, in one pass.
//
// Of the d elements that rotate, i pairs with i + d/2, and the pair rotates by position ·
// frequency[i]; in M-RoPE, by the position on its own axis. The rest of a head is paired up
// likewise, and stays as it is.
// The backward pass rotates the gradient the other way, then goes through the norm as in norm.cu.
//
// A warp takes a token. A lane holds one pack of pairs, so a few neighbouring
// lanes hold a head, and the warp works through the heads several at a time. A lane's angles are
// the same for every head: it computes them once, and there is no table to read. Memory bandwidth
// is the bound, as long as the next heads are on their way while it works on these. With few tokens
// latency would be, so then several warps share a token's heads.
#include <algorithm>
#include <numbers>
#include <utility>

#include "kernels/overlap.cuh"
#include "kernels/rope.hpp"
#include "kernels/store_whole.cuh"

namespace ftune::kernels {
namespace {

constexpr int kWarpsEach = 4;

struct Halves {
  Pack low;
  Pack high;
};

template <typename Function>
__device__ Halves map_halves(Function function, const Halves& a, const Halves& b) {
  return {make_pack([&](int i) { return function(a.low[i], b.low[i]); }),
          make_pack([&](int i) { return function(a.high[i], b.high[i]); })};
}

__device__ Halves multiply(const Halves& a, const Halves& b, float scale = 1) {
  return map_halves([&](float x, float y) { return x * scale * y; }, a, b);
}

template <typename T>
struct FetchedHalves {
  Fetched<T> low;
  Fetched<T> high;

  __device__ Halves values() const { return {low.values(), high.values()}; }
};

// One lane's share of the heads. Lanes past the end of a head or of a row hold zeros and store
// nothing, but stay to take part in the sums.
struct Lane {
  __device__ explicit Lane(const Rotation& rotation) : head_size(rotation.head_size) {
    while (group * 2 * kPack < head_size) group *= 2;
    const int lane = static_cast<int>(threadIdx.x % kWarp);
    first_head = lane / group;
    offset = lane % group * kPack;
    rotates = offset < rotation.rotated / 2;
    low = rotates ? offset : offset + rotation.rotated / 2;
    high = offset + (rotates ? rotation.rotated : head_size) / 2;
  }

  // A matrix of one head.
  __device__ HeadMatrix alone(const Matrix& matrix) const { return {matrix, head_size, head_size}; }

  __device__ bool holds(const Matrix& matrix, int head) const {
    return offset < head_size / 2 && head * head_size < matrix.columns;
  }

  template <typename T>
  __device__ FetchedHalves<T> fetch(const HeadMatrix& matrix, int64_t row, int head) const {
    if (!holds(matrix, head)) return {};
    return {Fetched<T>(matrix, row, matrix.place_of(head, low)),
            Fetched<T>(matrix, row, matrix.place_of(head, high))};
  }

  template <typename T>
  __device__ void write(const HeadMatrix& matrix, int64_t row, int head, const Halves& x) const {
    if (!holds(matrix, head)) return;
    store_whole<T>(matrix, row, matrix.place_of(head, low), x.low);
    store_whole<T>(matrix, row, matrix.place_of(head, high), x.high);
  }

  // The mean of a·b over the head.
  __device__ float mean(const Halves& a, const Halves& b) const {
    return lane_sum(dot(a.low, b.low) + dot(a.high, b.high), group) * share;
  }

  // Whether its thread block has any.
  __device__ bool has_heads(const Matrix& matrix) const {
    return static_cast<int>(blockIdx.y) * (kWarp / group) * head_size < matrix.columns;
  }

  // Calls `visit(head, fetch(head))` equally often in every lane of the warp, fetching one ahead.
  template <typename Fetch, typename Visit>
  __device__ void for_heads(const Matrix& matrix, Fetch fetch, Visit visit) const {
    const int at_once = kWarp / group;
    const int stride = gridDim.y * at_once;
    int head = blockIdx.y * at_once;
    for (auto next = fetch(head + first_head); head * head_size < matrix.columns; head += stride) {
      const auto fetched = next;
      next = fetch(head + first_head + stride);
      visit(head + first_head, fetched);
    }
  }

  int head_size;
  float share = 1 / static_cast<float>(head_size);
  int group = 1;  // Lanes for each head: a power of two.
  int first_head;
  int offset;  // Of its pairs, among a head's.
  bool rotates;
  int low;  // Where their two packs are in a head.
  int high;
};

template <typename T>
__device__ Halves read_weight(const Rotation& rotation, const Lane& lane) {
  const Halves stored = lane.fetch<T>(lane.alone(rotation.norm_weight), 0, 0).values();
  return map_halves([&](float w, float /*same*/) { return w + rotation.offset; }, stored, stored);
}

// The same angle, within ±π, where the card's own sine is right to 2⁻²¹. 2π is in two parts, so
// that a million radians lose no more than that.
__device__ float reduced(float angle) {
  constexpr double kCircle = 2 * std::numbers::pi;
  constexpr auto kHigh = static_cast<float>(kCircle);
  constexpr auto kLow = static_cast<float>(kCircle - kHigh);
  const float circles = rintf(angle * static_cast<float>(1 / kCircle));
  return fmaf(circles, -kLow, fmaf(circles, -kHigh, angle));
}

template <bool kByAxis>
class Rotator {
 public:
  __device__ Rotator(const Rotation& rotation, const Lane& lane, int64_t row, float direction) {
    const auto position_on = [&](int64_t axis) {
      return direction * static_cast<float>(rotation.positions[axis * rotation.tokens + row]);
    };
    float position = position_on(0);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (kByAxis && lane.rotates) position = position_on(rotation.axes[lane.offset + i]);
      const float angle =
          lane.rotates ? reduced(position * rotation.frequencies[lane.offset + i]) : 0;
      sine_[i] = lane.rotates ? rotation.amplitude * __sinf(angle) : 0;
      cosine_[i] = lane.rotates ? rotation.amplitude * __cosf(angle) : 1;
    }
  }

  __device__ Halves operator()(const Halves& x) const {
    return {make_pack([&](int i) { return x.low[i] * cosine_[i] - x.high[i] * sine_[i]; }),
            make_pack([&](int i) { return x.high[i] * cosine_[i] + x.low[i] * sine_[i]; })};
  }

 private:
  Pack sine_;
  Pack cosine_;
};

__device__ int64_t warp_index() { return int64_t{blockIdx.x} * kWarpsEach + threadIdx.x / kWarp; }

template <typename T, bool kByAxis, bool kNormed>
__global__ void __launch_bounds__(kWarpsEach* kWarp) rope_kernel(const Rope job) {
  const int64_t row = warp_index();
  if (row >= job.input.rows) return;
  const Lane lane(job.rotation);
  const Rotator<kByAxis> rotate(job.rotation, lane, row, 1);
  const Halves w = kNormed ? read_weight<T>(job.rotation, lane) : Halves{};

  const auto fetch = [&](int head) { return lane.fetch<T>(job.input, row, head); };
  lane.for_heads(job.input, fetch, [&](int head, const FetchedHalves<T>& input) {
    Halves x = input.values();
    if constexpr (kNormed) x = multiply(x, w, rsqrtf(lane.mean(x, x) + job.rotation.epsilon));
    lane.write<T>(job.output, row, head, rotate(x));
  });
}

template <typename T>
__global__ void __launch_bounds__(kWarpsEach* kWarp)
    rope_into_cache_kernel(const __grid_constant__ RopeIntoCache all) {
  admit_next_kernel();
  const Rope& job = all.parts[blockIdx.z];
  const int64_t row = warp_index();
  if (row >= job.input.rows || !Lane(job.rotation).has_heads(job.input)) return;
  const int64_t output_row = blockIdx.z == 0 ? row : all.paged.slot_of(row);
  const bool normed = job.rotation.norm_weight.data != nullptr;
  const Lane lane(job.rotation);
  const Rotator<false> rotate(job.rotation, lane, row, 1);
  const Halves w = normed ? read_weight<T>(job.rotation, lane) : Halves{};
  await_earlier_kernels();

  const auto fetch = [&](int head) { return lane.fetch<T>(job.input, row, head); };
  lane.for_heads(job.input, fetch, [&](int head, const FetchedHalves<T>& input) {
    Halves x = input.values();
    if (normed) x = multiply(x, w, rsqrtf(lane.mean(x, x) + job.rotation.epsilon));
    lane.write<T>(job.output, output_row, head, rotate(x));
  });
}

// Warp n takes tokens n, n + warps, and so on.
template <typename T, bool kByAxis, bool kNormed, bool kTrained = false>
__global__ void __launch_bounds__(kWarpsEach* kWarp)
    rope_backward_kernel(const RopeBackward job, int64_t warps) {
  if (warp_index() >= warps) return;
  const Lane lane(job.rotation);
  const Halves w = kNormed ? read_weight<T>(job.rotation, lane) : Halves{};
  Halves dw{};

  for (int64_t row = warp_index(); row < job.output_gradient.rows; row += warps) {
    const Rotator<kByAxis> rotate_back(job.rotation, lane, row, -1);
    const auto fetch = [&](int head) {
      return std::pair(lane.fetch<T>(job.output_gradient, row, head),
                       kNormed ? lane.fetch<T>(job.input, row, head) : FetchedHalves<T>{});
    };
    lane.for_heads(job.output_gradient, fetch, [&](int head, const auto& fetched) {
      const auto& [output_gradient, input] = fetched;
      Halves dx = rotate_back(output_gradient.values());
      if constexpr (kNormed) {
        const Halves x = input.values();
        const float r = rsqrtf(lane.mean(x, x) + job.rotation.epsilon);
        if constexpr (kTrained)
          dw = map_halves([](float a, float b) { return a + b; }, dw, multiply(x, dx, r));
        const Halves g = multiply(dx, w);
        const float along_x = lane.mean(g, x) * r * r;
        dx = map_halves([&](float g_i, float x_i) { return r * (g_i - x_i * along_x); }, g, x);
      }
      lane.write<T>(job.input_gradient, row, head, dx);
    });
  }

  if constexpr (kTrained) {
    for (int distance = lane.group; distance < kWarp; distance *= 2) {
      const auto add_other_head = [&](float own, float /*same*/) {
        return own + __shfl_xor_sync(kAllLanes, own, distance);
      };
      dw = map_halves(add_other_head, dw, dw);
    }
    lane.write<float>(lane.alone(job.weight_partials), warp_index(), lane.first_head, dw);
  }
}

// A warp for each token, times as many as fill a card and have something to do.
dim3 blocks_for(const Matrix& heads) {
  constexpr int64_t kEnoughWarps = 4096;
  const int64_t rounds = divide_up(heads.columns, 2 * kPack * kWarp);
  return dim3(divide_up(heads.rows, kWarpsEach),
              std::clamp<int64_t>(kEnoughWarps / heads.rows, 1, rounds));
}

// Calls `start<T, kByAxis>()`.
template <typename Start>
void launch_for(const char* name, const Rotation& rotation, Type type, Start start) {
  launch(name, type, [&]<typename T> {
    if (rotation.axes != nullptr) return start.template operator()<T, true>();
    start.template operator()<T, false>();
  });
}

}  // namespace

void rope(const Rope& job, Stream stream) {
  launch_for("rope", job.rotation, job.input.type, [&]<typename T, bool kByAxis> {
    const bool normed = job.rotation.norm_weight.data != nullptr;
    const auto kernel = normed ? rope_kernel<T, kByAxis, true> : rope_kernel<T, kByAxis, false>;
    kernel<<<blocks_for(job.input), kWarpsEach * kWarp, 0, stream>>>(job);
  });
}

void rope_into_cache(const RopeIntoCache& job, Stream stream) {
  dim3 blocks = blocks_for(job.parts[0].input);
  blocks.z = std::size(job.parts);
  launch("rope_into_cache", job.parts[0].input.type, [&]<typename T> {
    start_overlapping(rope_into_cache_kernel<T>, {blocks, kWarpsEach * kWarp}, stream, job);
  });
}

void rope_backward(const RopeBackward& job, Stream stream) {
  // A row of partial sums is one warp's.
  const bool trained = job.weight_partials.data != nullptr;
  const int64_t warps = trained ? job.weight_partials.rows : job.output_gradient.rows;
  const dim3 blocks = trained ? divide_up(warps, kWarpsEach) : blocks_for(job.output_gradient);
  launch_for("rope_backward", job.rotation, job.output_gradient.type,
             [&]<typename T, bool kByAxis> {
               const bool normed = job.rotation.norm_weight.data != nullptr;
               const auto kernel = trained  ? rope_backward_kernel<T, kByAxis, true, true>
                                   : normed ? rope_backward_kernel<T, kByAxis, true>
                                            : rope_backward_kernel<T, kByAxis, false>;
               kernel<<<blocks, kWarpsEach * kWarp, 0, stream>>>(job, warps);
             });
}

}  // namespace ftune::kernels
