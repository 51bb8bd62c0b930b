// How attention is cut into pieces of work.
//
// A piece owns a tile of neighbouring rows of one segment, for one head, and alone writes their
// results: that is why nothing depends on the order in which pieces run. The forward pass and the
// queries' gradient own queries, and go through the keys that those see. The gradients of keys and
// values own keys, and go through the queries that see those.
//
// Each kernel exists twice. With kLooksAhead, queries may see later keys; the other has no trace of
// that, and where none does, both give the same bits.
#pragma once

#include "kernels/attention.hpp"
#include "kernels/tiles/strip.cuh"

namespace ftune::kernels {

enum class Side { queries, keys };

struct Schedule {
  struct Tile {
    int segment;
    int depth;  // How many of the segment's tiles have less to do.
  };

  int count;
  int claimed[2];  // For each Side, how many pieces persistent thread blocks have taken.
  int unused;

  // `count` of them follow, the deepest first, so that the last to finish are short.
  __device__ Tile* tiles() { return reinterpret_cast<Tile*>(this + 1); }
};
static_assert(sizeof(Schedule) + sizeof(Schedule::Tile) ==
              attention_schedule_size(1) * sizeof(std::int32_t));

// Fills in `job.schedule` with the tiles of one side, unless the job is regular, and returns a
// bound on their count.
int64_t make_schedule(const Attention& job, Side side, int tile_rows, Stream stream);

// The same for the keys, after the queries' `tiles`, which will do unless there are more keys.
inline int64_t turn_to_keys(const Attention& job, int64_t tiles, int tile_rows, Stream stream) {
  return job.keys.rows == job.queries.rows ? tiles
                                           : make_schedule(job, Side::keys, tile_rows, stream);
}

__device__ inline Schedule& schedule_of(const Attention& job) {
  return *reinterpret_cast<Schedule*>(job.schedule);
}

constexpr int heads_on(Side side, const Attention& job) {
  return side == Side::queries ? job.heads : job.heads / job.summed;
}

struct Piece {
  Rows own;  // None, when the schedule has run out.
  Rows others;
  int head;
  int lead;  // By how many positions the first query comes after the first key. It may be < 0.
};

// Which head of the queries, or of the keys and values, a piece reads for its own rows.
template <Side kSide>
__device__ int own_head(const Attention& job, const Piece& piece) {
  return kSide == Side::queries ? piece.head : piece.head * job.summed / job.group;
}

// How many rows of its run come after the query in `row`; or for the keys' side, before it. Unless
// the job is causal, `queries` reach as far as their segment does in that direction.
template <Side kSide>
__device__ int reach_of(const Attention& job, Rows queries, int row) {
  if constexpr (kSide == Side::queries) {
    return job.causal ? job.reach[2 * row + 1] : queries.first + queries.count - 1 - row;
  } else {
    return job.causal ? job.reach[2 * row] : row - queries.first;
  }
}

template <Side kSide, bool kLooksAhead>
__device__ Piece find_piece(const Attention& job, int tile_rows, unsigned number) {
  const unsigned heads = heads_on(kSide, job);
  Schedule& schedule = schedule_of(job);
  const bool regular = kLooksAhead && job.is_regular();
  const int rows = static_cast<int>((kSide == Side::queries ? job.queries : job.keys).rows);
  const int tiles = regular ? (rows - 1) / tile_rows + 1 : schedule.count;
  if (number / heads >= tiles) return {};
  const auto [segment, depth] =
      regular ? Schedule::Tile{0, tiles - 1 - static_cast<int>(number / heads)}
              : schedule.tiles()[number / heads];
  const auto rows_in = [segment](const std::int32_t* starts) {
    return Rows{starts[segment], starts[segment + 1] - starts[segment]};
  };
  const Rows queries = rows_in(job.row_starts);
  const Rows keys = rows_in(job.key_starts);
  const int head = static_cast<int>(number % heads);

  if constexpr (kSide == Side::queries) {
    // Where all see as many keys, the last tile has the least to do, as it may be short.
    const int tile = kLooksAhead && !job.causal ? (queries.count - 1) / tile_rows - depth : depth;
    // Otherwise the short tile is the first, which sees the fewest keys. With a window, that would
    // move the steps of every other tile, so a row's bits would depend on the rows after it.
    const bool ends_whole = job.causal && job.window == kWidestWindow;
    const int lacking = ends_whole ? tile_rows - 1 - (queries.count - 1) % tile_rows : 0;
    const Rows rest = queries.after(max(tile * tile_rows - lacking, 0));
    const int count = min(rest.count, tile == 0 ? tile_rows - lacking : tile_rows);
    const int position = keys.count - rest.count;
    const int lead = min(position, job.window - 1);
    const int ahead = kLooksAhead ? reach_of<kSide>(job, queries, rest.first + count - 1) : 0;
    return {{rest.first, count}, {keys.first + position - lead, lead + count + ahead}, head, lead};
  } else {
    const int skipped = ((keys.count - 1) / tile_rows - depth) * tile_rows;
    const Rows rest = keys.after(skipped);
    const int count = min(rest.count, tile_rows);
    const int lead = max(rest.count - queries.count, 0);
    const Rows later = queries.after(queries.count - (rest.count - lead));
    // Keys that the window hides from every query still get one, masked, and so a gradient of 0.
    const int seen_by = max(min(later.count, count + job.window - 1 - lead), 1);
    const int behind = kLooksAhead ? reach_of<kSide>(job, queries, later.first) : 0;
    return {{rest.first, count}, {later.first - behind, seen_by + behind}, head, lead - behind};
  }
}

// Goes through a piece's `others`, kStep rows at a time, and on the keys' side through each head
// that it sums. It starts from the last rows: pieces that start together then want the same
// queries at the same time, and find them in the cache.
template <Side kSide, int kStep>
struct Walk {
  int offset;  // Into `others`.
  int member = 0;

  __device__ explicit Walk(const Piece& piece) : offset((piece.others.count - 1) / kStep * kStep) {}

  __device__ bool done() const { return offset < 0; }

  __device__ int head(const Attention& job, const Piece& piece) const {
    return kSide == Side::queries ? piece.head / job.group : piece.head * job.summed + member;
  }

  __device__ void advance(const Attention& job) {
    if (kSide == Side::keys && ++member < job.summed) return;
    member = 0;
    offset -= kStep;
  }
};

}  // namespace ftune::kernels
