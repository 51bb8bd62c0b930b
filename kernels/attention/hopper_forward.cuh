// Attention's forward pass on Hopper. For heads of 128 the tensor cores are the bound. Heads of 64
// have half the products for as many exponentials, and the two then cost about the same.
#pragma once

#include "kernels/attention/hopper_block.cuh"

namespace ftune::kernels {

// Ping-pong: the groups start their products in turn, so one's softmax meets another's products.
template <int kGroups>
class PingPong {
 public:
  __device__ explicit PingPong(int group) : group_(group) {
    if (group == kGroups - 1) pass();
  }

  template <typename Start>
  __device__ void take(Start start) const {
    wait_at_barrier(barrier_of(group_));
    start();
    pass();
  }

 private:
  __device__ static int barrier_of(int group) { return group == kGroups ? 1 : group + 1; }
  __device__ void pass() const { arrive_at_barrier(barrier_of(group_ + 1)); }

  int group_;
};

template <typename T, int kSize, bool kAhead>
struct Forward {
  static constexpr bool kLooksAhead = kAhead;
  static constexpr Side kSide = Side::queries;
  static constexpr int kGroups = kSize == 64 ? 3 : 2;
  static constexpr int kRows = kGroups * kGroupRows;
  static constexpr int kStep = kSize == kWidest ? 64 : 128;
  static constexpr int kParts = 2;  // Keys, then values, which are needed a step later.
  using Step = KeysOrValues<kStep, kSize, 0>;

  struct Own {
    PanelTile<kRows, kSize> queries;

    __device__ void fetch(const Attention& /*job*/, const TensorMaps<kAhead>& maps, Rows rows,
                          int head, Barrier& filled) {
      queries.fetch(maps.queries, rows, head, filled);
    }
  };

  static TensorMaps<kAhead> maps(const Attention& job) {
    return {.queries = map_of<kAhead>(job, job.queries, kRows),
            .keys = map_of<kAhead>(job, job.keys, kStep),
            .values = map_of<kAhead>(job, job.values, kStep)};
  }

  __device__ static void run(const Attention& job, Reader<Forward>& reader) {
    const PingPong<kGroups> turns(reader.group);
    while (reader.next_piece()) run_piece(job, reader, turns);
  }

  // A step's weights meet their values one step late, during the next one's softmax.
  __device__ static void run_piece(const Attention& job, Reader<Forward>& reader,
                                   const PingPong<kGroups>& turns) {
    const Piece& piece = reader.piece;
    const ScoreMask<kSide, kAhead> mask(job, piece, reader.row);
    const Place queries = reader.share_of(reader.own().queries);
    Walk<kSide, kStep> walk(piece);
    RunningSoftmax softmax;
    Strip<kSize> output{};
    Strip<kStep> scores;

    int keys = reader.next_step();
    turns.take([&] { start_scores<T>(scores, queries, reader.step(keys)); });
    await_products<0>(scores);
    reader.release_step(keys);
    mask.apply(scores, walk.offset);
    softmax.absorb(scores, job);
    Operand<kStep> weights = round_to<T>(scores);

    for (walk.advance(job); !walk.done(); walk.advance(job)) {
      const int values = reader.next_step();
      keys = reader.next_step();
      turns.take([&] {
        start_scores<T>(scores, queries, reader.step(keys));
        start_mix<T>(output, weights, reader.step(values));
      });
      await_products<1>(scores);
      reader.release_step(keys);
      mask.apply(scores, walk.offset);
      const ByRow correction = softmax.absorb(scores, job);
      reader.complete(scores);
      await_products<0>(output);
      reader.release_step(values);
      multiply(output, correction);
      weights = round_to<T>(scores);
    }

    reader.release_own();
    const int values = reader.next_step();
    start_mix<T>(output, weights, reader.step(values));
    await_products<0>(output);
    reader.release_step(values);
    softmax.finish<T>(output, job, piece.own.after(reader.row), piece.head);
  }
};

// For vision towers, where every row sees all of its segment's keys. Only the first step then has a
// mask, and most need no search for the highest score.
template <typename T, int kSize>
struct UnmaskedForward : Forward<T, kSize, true> {
  using Base = Forward<T, kSize, true>;
  using Base::kGroups, Base::kSide, Base::kStep;
  static constexpr int kParts = 1;
  using Step = KeyValuePanels<kStep, kSize>;

  __device__ static void run(const Attention& job, Reader<UnmaskedForward>& reader) {
    const PingPong<kGroups> turns(reader.group);
    while (reader.next_piece()) {
      if (uniform(reader.group * kGroupRows >= reader.piece.own.count)) {
        sit_out(job, reader, turns);
      } else {
        run_piece(job, reader, turns);
      }
    }
  }

  // For a group with no rows. A picture has few pieces, all long, and its short ones fill the
  // gaps at the end.
  __device__ static void sit_out(const Attention& job, Reader<UnmaskedForward>& reader,
                                 const PingPong<kGroups>& turns) {
    reader.release_own();
    for (Walk<kSide, kStep> walk(reader.piece); !walk.done(); walk.advance(job)) {
      reader.release_step(reader.next_step());
      turns.take([] {});
    }
  }

  // The softmax keeps its scores beside its weights, so the last step's weights must be used up
  // before it. The other groups' products fill that time.
  __device__ static void run_piece(const Attention& job, Reader<UnmaskedForward>& reader,
                                   const PingPong<kGroups>& turns) {
    const Piece& piece = reader.piece;
    const Place queries = reader.share_of(reader.own().queries);
    Walk<kSide, kStep> walk(piece);
    RunningSoftmax softmax;
    Strip<kSize> output{};
    Strip<kStep> scores;

    int slot = reader.next_step();
    turns.take([&] { start_scores<T>(scores, queries, reader.step(slot).keys); });
    await_products<0>(scores);
    const int keys = piece.others.count - walk.offset - first_column();
    scores.update([&](float score, int i) { return column_of(i) < keys ? score : -INFINITY; });
    softmax.absorb(scores, job);
    Operand<kStep> weights = round_to<T>(scores);

    for (walk.advance(job); !walk.done(); walk.advance(job)) {
      const int earlier = slot;
      slot = reader.next_step();
      turns.take([&] {
        start_mix<T>(output, weights, reader.step(earlier).values);
        start_scores<T>(scores, queries, reader.step(slot).keys);
      });
      await_products<0>(scores, output);
      reader.release_step(earlier);
      if (softmax.absorb_unless_higher<T>(scores, job, weights)) continue;
      multiply(output, softmax.absorb(scores, job));
      weights = round_to<T>(scores);
    }

    reader.release_own();
    start_mix<T>(output, weights, reader.step(slot).values);
    await_products<0>(output);
    reader.release_step(slot);
    softmax.finish<T>(output, job, piece.own.after(reader.row), piece.head);
  }
};

}  // namespace ftune::kernels
