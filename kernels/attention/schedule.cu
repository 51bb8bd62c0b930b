// Lists the tiles of all segments, deepest first, with a counting sort in one thread block. The
// host never looks at the lengths. Tiles of one depth come in any order, which changes no result.
// Latency is the bound: a few microseconds.
#include "kernels/attention/schedule.cuh"

namespace ftune::kernels {
namespace {

constexpr int kBuckets = 1024;  // One for each thread. The deepest tiles share the first.

__global__ void __launch_bounds__(kBuckets)
    schedule_kernel(Attention job, const std::int32_t* starts, int tile_rows) {
  __shared__ int places[kBuckets];
  __shared__ int warp_totals[kWarp];
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  const auto for_each_tile = [&](auto visit) {
    for (int segment = lane; segment < job.segments; segment += kWarp) {
      const int rows = starts[segment + 1] - starts[segment];
      for (int depth = warp; depth * tile_rows < rows; depth += kBuckets / kWarp) {
        visit(Schedule::Tile{segment, depth}, &places[max(kBuckets - 1 - depth, 0)]);
      }
    }
  };

  places[threadIdx.x] = 0;
  __syncthreads();
  for_each_tile([](Schedule::Tile /*tile*/, int* place) { atomicAdd(place, 1); });
  __syncthreads();

  const int size = places[threadIdx.x];
  int end = size;
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int earlier = __shfl_up_sync(kAllLanes, end, distance);
    if (lane >= distance) end += earlier;
  }
  if (lane == kWarp - 1) warp_totals[warp] = end;
  __syncthreads();
  end += lane_sum(lane < warp ? warp_totals[lane] : 0);
  places[threadIdx.x] = end - size;
  __syncthreads();

  Schedule& schedule = schedule_of(job);
  if (threadIdx.x == kBuckets - 1) schedule = {.count = end};
  for_each_tile(
      [&](Schedule::Tile tile, int* place) { schedule.tiles()[atomicAdd(place, 1)] = tile; });
}

}  // namespace

int64_t make_schedule(const Attention& job, Side side, int tile_rows, Stream stream) {
  const bool keys = side == Side::keys;
  if (!job.is_regular()) {
    schedule_kernel<<<1, kBuckets, 0, stream>>>(job, keys ? job.key_starts : job.row_starts,
                                                tile_rows);
    check_launch("attention's schedule");
  }
  return (keys ? job.keys : job.queries).rows / tile_rows + job.segments;
}

}  // namespace ftune::kernels
