// Adding fp32 terms to a gradient that is held in bf16.
//
//   sum ← round(sum + term), stochastically, with noise from the key and the element's index
//
// A thread block takes a row. Memory bandwidth is the bound: 8 bytes a weight, of which 4 cross the
// bus if the sums are in host memory. A step's first addition doesn't read them.
#include "kernels/gradient_sum.hpp"
#include "kernels/rounding.cuh"

namespace ftune::kernels {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads) add_rounded_kernel(const AddRounded job) {
  const int64_t from = blockIdx.x;
  if (job.indices != nullptr && job.firsts[from] != from) return;
  const int64_t to = job.indices != nullptr ? job.indices[from] : job.first_row + from;
  const auto key = static_cast<std::uint64_t>(*job.key);
  for (int64_t column = int64_t{kPack} * threadIdx.x; column < job.sums.columns;
       column += int64_t{kPack} * kThreads) {
    const Pack sum = key == 0 ? Pack{} : load<__nv_bfloat16>(job.sums, to, column);
    const Pack term = load<float>(job.terms, from, column);
    const auto rounded = round_pack(make_pack([&](int i) { return sum[i] + term[i]; }), key,
                                    to * job.sums.columns + column);
    copy_pack<std::uint16_t>(element<std::uint16_t>(job.sums, to, column), &rounded);
  }
}

// A warp takes an index, and at the latest finds it in its own place.
__global__ void __launch_bounds__(kThreads)
    first_occurrences_kernel(const int64_t* indices, int64_t count, int64_t* firsts) {
  const int64_t own = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarp;
  if (own >= count) return;
  const int64_t wanted = indices[own];
  const unsigned lane = threadIdx.x % kWarp;
  for (int64_t first = 0; first <= own; first += kWarp) {
    const int64_t seen = first + lane;
    const unsigned found = __ballot_sync(kAllLanes, seen <= own && indices[seen] == wanted);
    if (found == 0) continue;
    if (lane == 0) firsts[own] = first + __ffs(static_cast<int>(found)) - 1;
    return;
  }
}

}  // namespace

void add_rounded(const AddRounded& job, Stream stream) {
  add_rounded_kernel<<<job.terms.rows, kThreads, 0, stream>>>(job);
  check_launch("add_rounded");
}

void first_occurrences(const int64_t* indices, int64_t count, int64_t* firsts, Stream stream) {
  first_occurrences_kernel<<<divide_up(count * kWarp, kThreads), kThreads, 0, stream>>>(
      indices, count, firsts);
  check_launch("first_occurrences");
}

}  // namespace ftune::kernels
