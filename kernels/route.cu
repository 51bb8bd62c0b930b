// The MoE router's top-k choice, and a stable sort of the tokens' copies by expert.
//
// To choose, a warp takes a token, and picks the best of what is left until it has enough. To sort,
// a thread block takes an expert: it counts the copies of earlier experts, and then numbers its own
// in their order. That needs no atomics. Both are bound by latency, and take microseconds.
//
// With q the gradient of the logarithm of a score s, the logit's is q·(1 − s) under a sigmoid, and
// q − s·Σq under a softmax.
#include "kernels/device.cuh"
#include "kernels/route.hpp"

namespace ftune::kernels {
namespace {

constexpr int kWarpsEach = 4;
constexpr int kSortThreads = 1024;

__device__ int own_lane() { return threadIdx.x % kWarp; }
__device__ int64_t own_token() { return int64_t{blockIdx.x} * kWarpsEach + threadIdx.x / kWarp; }

// Numbers that sort as the floats do, with NaN the highest. None is 0.
__device__ unsigned standing_of(float value) {
  const unsigned bits = __float_as_uint(value);
  if (isnan(value)) return ~0U;
  return value < 0 ? ~bits : bits | 1U << 31;
}

// Gives each lane the index of the highest standing in [first, end); of equals, the first.
template <typename Standing>
__device__ int best_of(int first, int end, Standing standing) {
  std::uint64_t best = 0;
  for (int i = first + own_lane(); i < end; i += kWarp) {
    best = max(best, std::uint64_t{standing(i)} << 32 | ~static_cast<unsigned>(i));
  }
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    best = max(best, __shfl_xor_sync(kAllLanes, best, distance));
  }
  return static_cast<int>(~static_cast<unsigned>(best));
}

__device__ void write_scores(const float* logits, const Routing& routing, float* scores) {
  const int experts = static_cast<int>(routing.experts);
  if (routing.sigmoid) {
    for (int e = own_lane(); e < experts; e += kWarp) scores[e] = 1 / (1 + expf(-logits[e]));
    return;
  }
  const float highest = logits[best_of(0, experts, [&](int e) { return standing_of(logits[e]); })];
  float sum = 0;
  for (int e = own_lane(); e < experts; e += kWarp) sum += expf(logits[e] - highest);
  sum = lane_sum(sum);
  for (int e = own_lane(); e < experts; e += kWarp) scores[e] = expf(logits[e] - highest) / sum;
}

// Sets the standing of the experts outside the best groups to 0. Lane g holds that of group g.
template <typename Biased>
__device__ void drop_groups(const Routing& routing, Biased biased, unsigned* standings) {
  const int size = static_cast<int>(routing.experts / routing.groups);
  unsigned own = 0;
  for (int group = 0; group < routing.groups; ++group) {
    const int first = group * size;
    const int best = best_of(first, first + size, [&](int e) { return standings[e]; });
    const int second =
        best_of(first, first + size, [&](int e) { return e == best ? 0 : standings[e]; });
    if (own_lane() == group) own = standing_of(biased(best) + biased(second));
  }
  __syncwarp();
  for (int group = 0; group < routing.groups; ++group) {
    const unsigned its = __shfl_sync(kAllLanes, own, group);
    const bool ahead = own > its || (own == its && own_lane() < group);
    if (__popc(__ballot_sync(kAllLanes, ahead)) < routing.kept_groups) continue;
    for (int e = own_lane(); e < size; e += kWarp) standings[group * size + e] = 0;
  }
  __syncwarp();
}

// Lane j holds the token's choice j.
__global__ void __launch_bounds__(kWarpsEach* kWarp)
    choose_kernel(const float* logits, const float* choice_bias, const Route taken) {
  __shared__ unsigned by_warp[kWarpsEach][kMostExperts];
  const Routing& routing = taken.routing;
  const int experts = static_cast<int>(routing.experts);
  const int64_t token = own_token();
  if (token >= taken.tokens) return;

  float* const scores = taken.scores + token * experts;
  write_scores(logits + token * experts, routing, scores);
  const auto biased = [&](int e) { return scores[e] + (choice_bias ? choice_bias[e] : 0); };
  unsigned* const standings = by_warp[threadIdx.x / kWarp];
  for (int e = own_lane(); e < experts; e += kWarp) standings[e] = standing_of(biased(e));
  __syncwarp();
  if (routing.kept_groups < routing.groups) drop_groups(routing, biased, standings);

  int choice = 0;
  for (int j = 0; j < routing.chosen; ++j) {
    const int best = best_of(0, experts, [&](int e) { return standings[e]; });
    __syncwarp();
    if (own_lane() == j) standings[choice = best] = 0;
    __syncwarp();
  }
  const bool holds = own_lane() < routing.chosen;
  const float score = holds ? scores[choice] : 0;
  const float sum = routing.normalizes ? lane_sum(score) + 1e-20F : 1;
  if (!holds) return;
  taken.experts[token * routing.chosen + own_lane()] = choice;
  taken.weights[token * routing.chosen + own_lane()] =
      score / sum * static_cast<float>(routing.scale);
}

// Each warp goes through its own stretch of the copies, twice.
__global__ void __launch_bounds__(kSortThreads) sort_kernel(const Route taken) {
  __shared__ int by_warp[kSortThreads / kWarp];
  const int64_t expert = blockIdx.x;
  const int warp = threadIdx.x / kWarp;
  const int64_t copies = taken.tokens * taken.routing.chosen;
  const int64_t stretch = divide_up(copies, kSortThreads) * kWarp;
  const auto for_stretch = [&](auto visit) {
#pragma unroll 4
    for (int64_t i = warp * stretch + own_lane(); i < (warp + 1) * stretch; i += kWarp) {
      visit(i, i < copies ? __ldg(taken.experts + i) : kMostExperts);
    }
  };

  int earlier = 0;
  int own = 0;
  for_stretch([&](int64_t /*copy*/, int64_t its) {
    earlier += its < expert;
    own += its == expert;
  });
  by_warp[warp] = lane_sum(own);
  int64_t row = block_sum(earlier);  // Its barriers also publish `by_warp`.
  row += lane_sum(own_lane() < warp ? by_warp[own_lane()] : 0);

  for_stretch([&](int64_t copy, int64_t its) {
    const unsigned owners = __ballot_sync(kAllLanes, its == expert);
    if (its == expert) taken.rows[copy] = row + __popc(owners & ((1U << own_lane()) - 1));
    row += __popc(owners);
  });
  if (threadIdx.x == kSortThreads - 1) taken.ends[expert] = row;
}

template <typename T>
__global__ void __launch_bounds__(kWarpsEach* kWarp)
    route_backward_kernel(const RouteBackward job) {
  __shared__ float by_warp[kWarpsEach][kMostExperts];
  const Route& taken = job.taken;
  const Routing& routing = taken.routing;
  const int experts = static_cast<int>(routing.experts);
  const int64_t token = own_token();
  if (token >= taken.tokens) return;

  const float* const scores = taken.scores + token * experts;
  float* const q = by_warp[threadIdx.x / kWarp];
  for (int e = own_lane(); e < experts; e += kWarp) {
    q[e] = job.scores_gradient ? job.scores_gradient[token * experts + e] * scores[e] : 0;
  }
  const bool holds = own_lane() < routing.chosen;
  const int64_t copy = token * routing.chosen + own_lane();
  const float gate_gradient = holds ? job.gate_gradients[taken.rows[copy]] : 0;
  const float shared =
      routing.normalizes ? lane_sum(gate_gradient) / static_cast<float>(routing.scale) : 0;
  __syncwarp();
  if (holds) q[taken.experts[copy]] += gate_gradient - taken.weights[copy] * shared;
  __syncwarp();

  float sum = 0;
  for (int e = own_lane(); e < experts; e += kWarp) sum += q[e];
  sum = lane_sum(sum);
  for (int e = own_lane(); e < experts; e += kWarp) {
    *element<T>(job.logits_gradient, token, e) =
        static_cast<T>(q[e] - scores[e] * (routing.sigmoid ? q[e] : sum));
  }
}

}  // namespace

void route(const float* logits, const float* choice_bias, const Route& taken, Stream stream) {
  choose_kernel<<<divide_up(taken.tokens, kWarpsEach), kWarpsEach * kWarp, 0, stream>>>(
      logits, choice_bias, taken);
  sort_kernel<<<taken.routing.experts, kSortThreads, 0, stream>>>(taken);
  check_launch("route");
}

void route_backward(const RouteBackward& job, Stream stream) {
  launch("route_backward", job.logits_gradient.type, [&]<typename T> {
    route_backward_kernel<T>
        <<<divide_up(job.taken.tokens, kWarpsEach), kWarpsEach * kWarp, 0, stream>>>(job);
  });
}

}  // namespace ftune::kernels
