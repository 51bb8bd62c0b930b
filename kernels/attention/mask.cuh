// Which scores count. A query sees a key if it comes less than `window` positions after it, and no
// further before it than their run reaches.
#pragma once

#include "kernels/attention/schedule.cuh"
#include "kernels/tiles/strip.cuh"

namespace ftune::kernels {

// For the strips of a warp whose rows start `row` rows into the piece's own.
template <Side kSide, bool kLooksAhead>
class ScoreMask {
 public:
  __device__ ScoreMask(const Attention& job, const Piece& piece, int row)
      : window_(job.window), lead_(piece.lead), row_(row) {
    if constexpr (kLooksAhead) {
      // The rows of the queries that line up with the own ones, and with the others.
      const int own = kSide == Side::queries ? piece.own.first : piece.others.first - piece.lead;
      const Rows others{kSide == Side::queries ? own - piece.lead : piece.others.first,
                        piece.others.count};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int index = row + strip_row(half);
        // Keys from a cache or a parent line up with no query.
        if (index < piece.own.count && own + index >= others.first)
          reach_[half] = reach_of<kSide>(job, others, own + index);
      }
      // A later query sees no less far ahead, and an earlier key is seen from no less far behind.
      shortest_ = kSide == Side::queries ? __shfl_sync(kAllLanes, reach_[0], 0)
                                         : __shfl_sync(kAllLanes, reach_[1], kWarp - 1);
    }
  }

  // Sets the hidden scores to −∞, in a strip that starts `column` rows into the others.
  template <int kColumns>
  __device__ void apply(Strip<kColumns>& scores, int column) const {
    const int corner = lead_ + kSign * (row_ - column);
    if (is_visible(corner + kSign * (kStripRows - 1), shortest_) &&
        is_visible(corner - kSign * (kColumns - 1), shortest_))
      return;
    const int first = corner + kSign * (strip_row(0) - first_column());
    scores.update([&](float score, int i) {
      const int distance = first + kSign * (half_of(i) * 8 - column_of(i));
      return is_visible(distance, reach_[half_of(i)]) ? score : -INFINITY;
    });
  }

 private:
  static constexpr int kSign = kSide == Side::queries ? 1 : -1;

  // The distance is by how many positions the query comes after the key.
  __device__ bool is_visible(int distance, unsigned reach) const {
    return distance + reach < window_ + reach;
  }

  int window_;
  int lead_;
  int row_;
  int reach_[2]{};    // Of a lane's two rows.
  int shortest_ = 0;  // The reach of the warp's row that sees least.
};

}  // namespace ftune::kernels
