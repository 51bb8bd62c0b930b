// What the scan's three passes are made of: a chunk's tiles in shared memory, and products of
// 16 × 16 blocks of them. 16-bit types use mma.sync. fp32 keeps its layout, with plain FMAs.
#pragma once

#include "kernels/mamba/layout.cuh"
#include "kernels/recurrent/pass.cuh"
#include "kernels/tiles/mma.cuh"

namespace ftune::kernels::scan {

inline constexpr int kBlock = 16;
inline constexpr int kChunkBlocks = kChunk / kBlock;
inline constexpr int kTeam = kChunkBlocks * kWarp;  // A warp for each 16 keys of a chunk.

template <typename CardType, typename Element>
struct Shape {
  using Card = CardType;
  using T = Element;
  static constexpr bool kFp32 = std::is_same_v<T, float>;
  static constexpr int kState = widest_mamba_state(kFp32 ? Type::fp32 : Type::bf16);
  static constexpr int kStateBlocks = kState / kBlock;
  static constexpr int kInWord = sizeof(uint4) / sizeof(T);
  static constexpr bool kCopiesAhead = Card::kCapability >= Ampere::kCapability;
};

// Through a shuffle, so that the compiler knows it to be the same for all lanes.
__device__ inline int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0); }

using Block = Strip<kBlock>;

// A block as the left side of a product.
template <typename S>
using Left = std::conditional_t<S::kFp32, Block, Operand<kBlock>>;

template <typename S>
__device__ Left<S> narrow(const Block& block) {
  if constexpr (S::kFp32) {
    return block;
  } else {
    return round_to<typename S::T>(block);
  }
}

template <typename S>
__device__ Block widen(const Left<S>& left) {
  if constexpr (S::kFp32) {
    return left;
  } else {
    Block block;
    block.update([&](float /*unset*/, int i) {
      const std::uint32_t word = left.words[i / 2];
      if constexpr (std::is_same_v<typename S::T, __half>) {
        return __half2float(__ushort_as_half(i % 2 == 0 ? word & 0xffffU : word >> 16));
      } else {
        return __uint_as_float(i % 2 == 0 ? word << 16 : word & 0xffff0000U);
      }
    });
    return block;
  }
}

// Elements in shared memory. `Order::offset` keeps each 8 of a row together, and 8 such rows in
// different banks. Rows and columns that are passed in are multiples of 16.
template <typename S, typename Order>
class Blocks {
 public:
  using T = typename S::T;

  template <bool kTransposed = false>
  __device__ Left<S> read(int row, int column) const {
    if constexpr (S::kFp32) {
      Block block;
      block.update([&](float /*unset*/, int i) {
        return at<kTransposed>(row, column, strip_row(half_of(i)), first_column() + column_of(i));
      });
      return block;
    } else {
      return matrices<kTransposed, !kTransposed>(row, column);
    }
  }

  // Adds `left` times the block at (row, column), or times its transpose, to `sums`.
  template <bool kTransposed = false>
  __device__ void multiply_add(Block& sums, const Left<S>& left, int row, int column) const {
    if constexpr (S::kFp32) {
#pragma unroll 1
      for (int place = 0; place < kQuad; ++place) {
#pragma unroll
        for (int i = 0; i < Block::kCount; ++i) {
          const float factor = __shfl_sync(kAllLanes, left.values[i], place, kQuad);
          sums.update([&](float sum, int j) {
            if (half_of(j) != half_of(i)) return sum;
            return sum + factor * at<kTransposed>(row, column, 2 * place + column_of(i),
                                                  first_column() + column_of(j));
          });
        }
      }
    } else {
      const Operand<kBlock> right = matrices<!kTransposed, !kTransposed>(row, column);
      S::Card::template multiply_add<T>(sums.values, left.words, right.words);
      S::Card::template multiply_add<T>(sums.values + 4, left.words, right.words + 2);
    }
  }

 protected:
  static constexpr int kWords = Order::kElements / S::kInWord;

  uint4 words_[kWords];

 private:
  __device__ const T* elements() const { return reinterpret_cast<const T*>(words_); }

  template <bool kTransposed>
  __device__ float at(int row, int column, int down, int across) const {
    return elements()[Order::offset(row, column) +
                      (kTransposed ? Order::offset(across, down) : Order::offset(down, across))];
  }

  // The block's four quarters, with the second either below the first or beside it.
  template <bool kTransposed, bool kDownFirst>
  __device__ Operand<kBlock> matrices(int row, int column) const {
    const int lane = lane_index();
    const int own = kDownFirst ? Order::offset(lane % 16, lane / 16 * 8)
                               : Order::offset(lane % 8 + lane / 16 * 8, lane / 8 % 2 * 8);
    Operand<kBlock> block;
    load_matrices<kTransposed>(
        block.words, shared_address(elements() + own) + Order::offset(row, column) * sizeof(T));
    return block;
  }
};

template <typename S, int kColumns>
struct PaddedRows {
  static constexpr int kElements = kChunk * (kColumns + S::kInWord);
  static constexpr int offset(int row, int column) {
    return row * (kColumns + S::kInWord) + column;
  }
};

// [kChunk, kColumns] of a matrix.
template <typename S, int kColumns>
class Tile : public Blocks<S, PaddedRows<S, kColumns>> {
 public:
  // A thread's part in copying `columns` of a matrix, from `column` on.
  struct Source {
    const uint4* from;
    int64_t stride;
    unsigned present = 0;

    __device__ Source(const Matrix& matrix, Window window, int column, int columns = kColumns)
        : from(reinterpret_cast<const uint4*>(element<typename S::T>(
              matrix, window.first + own_row(), column + own_word() * S::kInWord))),
          stride(matrix.stride / S::kInWord * kRowsAtOnce) {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        if (window.has(own_row() + i * kRowsAtOnce) && own_word() * S::kInWord < columns)
          present |= 1U << i;
      }
    }

    __device__ void move_right() { from += kInRow; }
  };

  // Starts the copy. A whole team calls it.
  __device__ void fetch(const Source& source) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      S::Card::copy(&this->words_[(own_row() + i * kRowsAtOnce) * (kInRow + 1) + own_word()],
                    source.from + i * source.stride, (source.present >> i & 1U) != 0);
    }
  }

 private:
  static constexpr int kInRow = kColumns / S::kInWord;
  static constexpr int kRowsAtOnce = kTeam / kInRow;
  static constexpr int kCopies = kChunk / kRowsAtOnce;

  __device__ static int own_row() { return threadIdx.x % kTeam / kInRow; }
  __device__ static int own_word() { return threadIdx.x % kInRow; }
};

// 8 × 8 quarters of blocks, one after the other: the order in which a warp holds its sums.
template <typename S>
struct Quarters {
  static constexpr int kElements = kSlice * S::kState;
  static constexpr int offset(int row, int column) {
    return (column / 8 * 2 + row / 8) * 64 + row % 8 * 8 + column % 8;
  }
};

// A slice of the state, or with `backward` of its gradient, between two chunks of a segment. `key`
// is the second's first. Such keys are a chunk or more apart, however many segments there are.
template <typename S>
__device__ typename S::T* state_at(const Mamba& job, bool backward, int key, int slice) {
  const int64_t place = (backward ? job.convolved.rows / kChunk + 1 : 0) + key / kChunk;
  return static_cast<typename S::T*>(job.states) +
         (place * job.sizes.padded_outputs() + slice * kSlice) * S::kState;
}

// [kSlice, kState]
template <typename S>
class State : public Blocks<S, Quarters<S>> {
 public:
  // A thread's part in copying one slice after the other.
  struct Source {
    const uint4* from;

    __device__ explicit Source(const typename S::T* stored)
        : from(reinterpret_cast<const uint4*>(stored) + threadIdx.x % kTeam) {}
  };

  // A whole team calls this, and the next.
  __device__ void fetch_next(Source& source) {
#pragma unroll
    for (int first = 0; first < State::kWords; first += kTeam)
      S::Card::copy(&this->words_[first + threadIdx.x % kTeam], source.from + first, true);
    source.from += State::kWords;
  }

  // This thread's part of the sum of the two states' products.
  __device__ float overlap(const State& other) const {
    float sum = 0;
#pragma unroll
    for (int first = 0; first < State::kWords; first += kTeam) {
      const Block a = values_in(this->words_[first + threadIdx.x % kTeam]);
      const Block b = values_in(other.words_[first + threadIdx.x % kTeam]);
#pragma unroll
      for (int i = 0; i < S::kInWord; ++i) sum += a.values[i] * b.values[i];
    }
    return sum;
  }

 private:
  __device__ static Block values_in(uint4 word) {
    if constexpr (S::kFp32) {
      return {{__uint_as_float(word.x), __uint_as_float(word.y), __uint_as_float(word.z),
               __uint_as_float(word.w)}};
    } else {
      return widen<S>({{word.x, word.y, word.z, word.w}});
    }
  }
};

// Δ and the decay for a chunk of one head. Beyond the chunk's count, time stands still.
struct alignas(16) Steps {
  float numbers[2][kChunk];

  // kThreads neighbours call it.
  template <typename S, int kThreads>
  __device__ void fetch(const Mamba& job, const Chunk& chunk, int head) {
#pragma unroll
    for (int first = 0; first < 2 * kChunk; first += kThreads) {
      const int which = (first + threadIdx.x % kThreads) / kChunk;
      const int row = (first + threadIdx.x % kThreads) % kChunk;
      const int key = chunk.first + min(row, chunk.count() - 1);
      S::Card::copy(&numbers[which][row], step_at(job, which, head, key),
                    which == kDecay || row < chunk.count());
    }
  }

  __device__ float whole_decay() const { return numbers[kDecay][kChunk - 1]; }
  __device__ ByRow by_row(StepNumber which, int row) const {
    return {numbers[which][row + strip_row(0)], numbers[which][row + strip_row(1)]};
  }
  __device__ ByColumn by_column(StepNumber which, int column) const {
    return {numbers[which] + column};
  }
};

// By how many keys the row of value i, in the block at (row, column), comes after its column.
__device__ inline int lead_of(int row, int column, int i) {
  return row + strip_row(half_of(i)) - (column + first_column() + column_of(i));
}

// Goes through the slices of a group's heads.
struct Cursor {
  int slice;
  int head;
  int within_head = 0;

  __device__ Cursor(const MambaSizes& sizes, int group)
      : slice(group * sizes.group_slices()), head(group * (sizes.heads / sizes.groups)) {}

  __device__ int column() const { return slice * kSlice; }
  __device__ bool starts_head() const { return within_head == 0; }

  // Returns whether that ended a head.
  __device__ bool advance(const MambaSizes& sizes) {
    ++slice;
    if (++within_head < sizes.head_slices()) return false;
    within_head = 0;
    ++head;
    return true;
  }
};

// A quad trades words so that each of its lanes has 16 bytes in a row to write.
template <typename S>
__device__ void store_block(const Matrix& matrix, Window window, int row, int column,
                            const Block& block) {
  using T = typename S::T;
  if constexpr (S::kFp32) {
#pragma unroll
    for (int i = 0; i < Block::kCount; ++i) {
      const int own = row + strip_row(half_of(i));
      if (window.has(own))
        *element<T>(matrix, window.first + own, column + first_column() + column_of(i)) =
            block.values[i];
    }
  } else {
    const int place = lane_index() % kQuad;
    const auto trade = [&](std::uint32_t& low, std::uint32_t& high, int distance) {
      const bool upper = (place & distance) != 0;
      const std::uint32_t received = __shfl_xor_sync(kAllLanes, upper ? low : high, distance);
      low = upper ? received : low;
      high = upper ? high : received;
    };
    const Left<S> rounded = narrow<S>(block);
    uint4 pack{rounded.words[0], rounded.words[1], rounded.words[2], rounded.words[3]};
    trade(pack.x, pack.y, 1);
    trade(pack.z, pack.w, 1);
    trade(pack.x, pack.z, 2);
    trade(pack.y, pack.w, 2);
    const int own = row + strip_row(place % 2);
    if (window.has(own))
      *reinterpret_cast<uint4*>(element<T>(matrix, window.first + own, column + place / 2 * 8)) =
          pack;
  }
}

// Calls `fetch(stage)` and later `use(stage)`, `count` times each, with the copies for all other
// stages under way meanwhile. All the thread block's kThreads call it, though teams may do so from
// different places.
template <typename S, int kThreads, typename Stage, unsigned kStages, typename Fetch, typename Use>
__device__ void stream_through(Stage (&stages)[kStages], unsigned count, Fetch fetch, Use use) {
  static_assert(kStages >= 2);
#pragma unroll 1
  for (unsigned next = 0; next < count + kStages - 1; ++next) {
    if constexpr (S::kCopiesAhead)
      asm volatile("cp.async.wait_group %0;" ::"n"(kStages - 2) : "memory");
    asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
    if (next < count) fetch(stages[next % kStages]);
    if constexpr (S::kCopiesAhead) asm volatile("cp.async.commit_group;" ::: "memory");
    if (next >= kStages - 1) use(stages[(next + 1) % kStages]);
  }
}

template <template <typename> typename PassOf, typename Job, typename... Arguments>
void start_pass(const Job& job, int capability, dim3 blocks, Stream stream,
                Arguments... arguments) {
  if (job.input.type == Type::fp32) {
    start_as<PassOf, Shape<Turing, float>>(job, blocks, stream, arguments...);
  } else if (job.input.type == Type::bf16) {
    start_as<PassOf, Shape<Ampere, __nv_bfloat16>>(job, blocks, stream, arguments...);
  } else if (capability >= Ampere::kCapability) {
    start_as<PassOf, Shape<Ampere, __half>>(job, blocks, stream, arguments...);
  } else {
    start_as<PassOf, Shape<Turing, __half>>(job, blocks, stream, arguments...);
  }
}

}  // namespace ftune::kernels::scan
