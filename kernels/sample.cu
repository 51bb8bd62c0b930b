// Samples a token from each row of logits, without sorting them.
//
//   share = exp((logit − highest) / temperature),  which is 1 for the likeliest token
//
// Every filter comes down to a least share, which bisection finds. The token is the first at which
// the running sum of the shares that are left passes a uniform random number. Shares are summed as
// integers, so no order of summing changes a result. A thread block takes a row and reads it from
// the L2 cache twice, and about a dozen times more for each of top-k and top-p. Arithmetic is
// the bound.
#include "kernels/device.cuh"
#include "kernels/random.hpp"
#include "kernels/sample.hpp"

namespace ftune::kernels {
namespace {

constexpr int kThreads = kWarp * kWarp;
constexpr int kInFlight = 8;

// A share in units of 2^-40, which leaves room for a vocabulary of 2^23.
using Mass = unsigned long long;
constexpr float kWholeMass = 0x1p40F;

__device__ Mass mass_of(float share) { return static_cast<Mass>(share * kWholeMass); }

__device__ float block_highest(float value) {
  return block_reduce(value, -INFINITY, [](float a, float b) { return fmaxf(a, b); });
}

template <typename T>
class Row {
 public:
  __device__ explicit Row(const Sample& job)
      : products_(element<T>(job.products, blockIdx.x, 0)),
        size_(static_cast<int>(job.products.columns)),
        scale_(job.scale),
        cap_(job.cap),
        coldness_(job.filters.temperature > 0 ? fminf(1 / job.filters.temperature, 3e38F) : 1) {
    float highest = -INFINITY;
    for_own([&](float logit) { highest = fmaxf(highest, isnan(logit) ? INFINITY : logit); });
    highest_ = block_highest(highest);
  }

  __device__ bool finite() const { return isfinite(highest_); }

  __device__ float log_share(int id) const {
    return (logit_of(products_[id]) - highest_) * coldness_;
  }

  // The sum of `measure(share)` over the row.
  template <typename Measure>
  __device__ Mass total(Measure measure) const {
    Mass sum = 0;
    for_own([&](float logit) { sum += measure(share_of(logit)); });
    return block_sum(sum);
  }

  // The highest share, no lower than `low`, such that those that reach it measure `enough`. Each
  // bound moves on to a share that occurs, so few rounds are needed.
  template <typename Measure>
  __device__ float least_share(float low, Mass enough, Measure measure) const {
    for (float high = 1; low < high;) {
      const float pivot = __uint_as_float((__float_as_uint(low) + __float_as_uint(high) + 1) / 2);
      Mass sum = 0;
      float above = high;
      float below = low;
      for_own([&](float logit) {
        const float share = share_of(logit);
        if (share >= pivot) {
          sum += measure(share);
          above = fminf(above, share);
        } else {
          below = fmaxf(below, share);
        }
      });
      if (block_sum(sum) >= enough) {
        low = -block_highest(-above);
      } else {
        high = block_highest(below);
      }
    }
    return low;
  }

  // The first token at which the running sum of `mass(logit)` passes `fraction` / 2^64 of the
  // `whole`, which it sets. Each round cuts what is left into a part for each warp.
  template <typename Weigh>
  __device__ int find(Mass fraction, Weigh mass, Mass& whole) const {
    __shared__ Mass by_part[kWarp];
    const int warp = threadIdx.x / kWarp;
    const int lane = threadIdx.x % kWarp;
    int begin = 0;
    Mass target = 0;
    whole = mass(highest_);
    for (int size = size_; size > 1;) {
      const int part = divide_up(size, kWarp);
      Mass sum = 0;
      visit(begin + warp * part + lane, begin + min((warp + 1) * part, size), kWarp,
            [&](float logit) { sum += mass(logit); });
      sum = lane_sum(sum);
      __syncthreads();
      if (lane == 0) by_part[warp] = sum;
      __syncthreads();
      if (size == size_) target = __umul64hi(fraction, whole = lane_sum(by_part[lane]));
      int chosen = 0;
      while (chosen < kWarp - 1 && target >= by_part[chosen]) target -= by_part[chosen++];
      begin += chosen * part;
      size = min(part, size - chosen * part);
    }
    return begin;
  }

  __device__ bool is_highest(float logit) const { return logit == highest_; }
  __device__ float share_of(float logit) const { return __expf((logit - highest_) * coldness_); }

 private:
  // Not fused with what follows, so that every pass sees the same logits.
  __device__ float logit_of(T product) const {
    const float scaled = __fmul_rn(static_cast<float>(product), scale_);
    return cap_ > 0 ? __fmul_rn(tanhf(scaled / cap_), cap_) : scaled;
  }

  template <typename Visit>
  __device__ void visit(int first, int end, int stride, Visit see) const {
    for (; first < end; first += kInFlight * stride) {
      T products[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) products[i] = products_[min(first + i * stride, end - 1)];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * stride < end) see(logit_of(products[i]));
      }
    }
  }

  template <typename Visit>
  __device__ void for_own(Visit see) const {
    visit(threadIdx.x, size_, kThreads, see);
  }

  const T* products_;
  int size_;
  float scale_;
  float cap_;
  float coldness_;
  float highest_;
};

template <typename T>
__device__ int sample_token(const Row<T>& row, const Filters& filters, Mass fraction, Mass& kept) {
  float least = 0;
  const auto kept_mass = [&](float share) { return share >= least ? mass_of(share) : 0; };
  if (filters.top_k > 0) {
    least = row.least_share(least, filters.top_k, [](float /*share*/) { return Mass{1}; });
  }
  if (filters.top_p < 1) {
    const double enough = static_cast<double>(row.total(kept_mass)) * filters.top_p;
    least = row.least_share(least, static_cast<Mass>(ceil(enough)), kept_mass);
  }
  least = fminf(fmaxf(least, filters.min_p), 1);
  return row.find(fraction, [&](float logit) { return kept_mass(row.share_of(logit)); }, kept);
}

template <typename T>
__global__ void __launch_bounds__(kThreads) sample_kernel(const Sample job) {
  const Row<T> row(job);
  int id = 0;
  float log_probability = NAN;
  if (row.finite()) {
    const Filters& filters = job.filters;
    const Mass fraction = random_bits(job.keys[blockIdx.x], job.counters[blockIdx.x]);
    Mass whole = 0;
    id = filters.temperature > 0
             ? sample_token(row, filters, fraction, whole)
             : row.find(0, [&](float logit) { return Mass{row.is_highest(logit)}; }, whole);
    if (filters.temperature == 0 || filters.top_k > 0 || filters.top_p < 1 || filters.min_p > 0)
      whole = row.total([](float share) { return mass_of(share); });
    log_probability = row.log_share(id) - logf(static_cast<float>(whole) / kWholeMass);
  }
  if (threadIdx.x == 0) {
    job.ids[blockIdx.x] = id;
    job.log_probabilities[blockIdx.x] = log_probability;
  }
}

}  // namespace

void sample(const Sample& job, Stream stream) {
  launch("sample", job.products.type,
         [&]<typename T> { sample_kernel<T><<<job.products.rows, kThreads, 0, stream>>>(job); });
}

}  // namespace ftune::kernels
