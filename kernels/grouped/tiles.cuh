// How a grouped product is cut into tiles.
//
// A tile is some rows of one run, by some columns. One thread block computes it, over the whole
// inner dimension and in order, so a row's result depends on no other row. The tiles of a run are
// numbered together, and so are computed while its matrix is in the cache.
#pragma once

#include <algorithm>

#include "kernels/grouped.hpp"
#include "kernels/tiles/strip.cuh"

namespace ftune::kernels {

inline constexpr int kTileRows = 128;
inline constexpr int kInnerStep = 64;
// Low-rank products get tiles of this width.
inline constexpr int kNarrowTile = 64;

__device__ inline Rows rows_of_run(const Runs& runs, int run) {
  const int index = runs.first + run;
  const int first = index == 0 ? 0 : static_cast<int>(__ldg(runs.ends + index - 1));
  return {first, static_cast<int>(__ldg(runs.ends + index)) - first};
}

struct GroupedTile {
  int run;
  Rows rows;  // To the end of the run.
  int column;
};

// Calls `visit(tile)` for each of this thread block's tiles.
template <int kColumns, typename Visit>
__device__ void for_own_tiles(const GroupedMatmul& job, Visit visit) {
  const int across = static_cast<int>(divide_up(job.output.columns, kColumns));
  int next = blockIdx.x;  // Counted from the run's first.
  for (int run = 0; run < job.runs.count; ++run) {
    const Rows rows = rows_of_run(job.runs, run);
    const int tiles = (rows.count + kTileRows - 1) / kTileRows * across;
    for (; next < tiles; next += gridDim.x) {
      visit(GroupedTile{run, rows.after(next / across * kTileRows), next % across * kColumns});
    }
    next -= tiles;
  }
}

// Finishes and writes the strip that starts `row` rows into the tile.
template <typename T, int kColumns>
__device__ void store_sums(const GroupedMatmul& job, const GroupedTile& tile, int row,
                           Strip<kColumns>& sums) {
  const int width = static_cast<int>(job.output.columns) - tile.column;

  if (job.biases.data != nullptr) {
    const T* const biases = element<T>(job.biases, tile.run, tile.column + first_column());
    sums.update([&](float sum, int i) {
      return sum + static_cast<float>(biases[min(i / 4 * kPack, width - kPack) + i % 2]);
    });
  }
  multiply(sums, {job.scale, job.scale});
  store_strip<T>(job.output, tile.rows.after(row), tile.column, width, sums);
}

// Enough thread blocks to fill the card, unless there can't be as many tiles.
inline int64_t blocks_for(const GroupedMatmul& job, int columns, int each_processor) {
  const int64_t most_tiles =
      (job.output.rows / kTileRows + job.runs.count) * divide_up(job.output.columns, columns);
  return std::min<int64_t>(most_tiles,
                           each_processor * card_attribute(cudaDevAttrMultiProcessorCount));
}

// A stretch of the inner dimension of one term.
struct InnerStep {
  int term;
  Rows inner;  // To the end of the term's.

  __device__ InnerStep(const GroupedMatmul& job, int step) {
    const int in_first = steps_in(job, 0);
    term = step < in_first ? 0 : 1;
    inner = Rows{0, static_cast<int>(job.terms[term].left.columns)}.after((step - term * in_first) *
                                                                          kInnerStep);
  }

  __device__ static int count(const GroupedMatmul& job) {
    return steps_in(job, 0) + steps_in(job, 1);
  }

  // Which rows of the term's `right` a tile needs.
  template <bool kTransposed>
  __device__ Rows rows_of_right(const GroupedMatmul& job, const GroupedTile& tile) const {
    const int columns = static_cast<int>(job.output.columns);
    if constexpr (kTransposed) return Rows{tile.run * columns, columns}.after(tile.column);
    return {tile.run * (inner.first + inner.count) + inner.first, inner.count};
  }

 private:
  __device__ static int steps_in(const GroupedMatmul& job, int term) {
    return static_cast<int>(divide_up(job.terms[term].left.columns, kInnerStep));
  }
};

void hopper_grouped_matmul(const GroupedMatmul& job, Stream stream);

}  // namespace ftune::kernels
