// How the adapters' kernels take a wide matrix: a slab at a time, through a ring in shared memory.
// Neighbouring threads copy neighbouring packs, some steps ahead. Each then turns its own packs
// into what the products take, in place: that is where the gate and dropout's mask are made.
#pragma once

#include "kernels/activation.cuh"
#include "kernels/low_rank.hpp"
#include "kernels/tiles/mma.cuh"

#ifdef __NVCC__
#pragma nv_diag_suppress declared_but_not_referenced  // For Turing, little here is used.
#endif

namespace ftune::kernels {

// In one instruction for each row. From C++, the compiler makes five.
__device__ inline uint4* pack_at(const Matrix& matrix, unsigned row, unsigned column) {
  uint4* pack;
  asm("mad.wide.u32 %0, %1, %2, %3;"
      : "=l"(pack)
      : "r"(row), "r"(static_cast<unsigned>(matrix.stride) * 2),
        "l"(static_cast<std::uint16_t*>(matrix.data) + column));
  __builtin_assume(__isGlobal(pack));
  return pack;
}

__device__ inline bool is_inside(const Matrix& matrix, int row, int column) {
  const int rows = matrix.rows, columns = matrix.columns;
  return row < rows && column < columns;
}

// A matrix of 16-bit elements in shared memory, swizzled so that the eight rows that ldmatrix reads
// together fall in different banks.
template <int kRows, int kColumns>
class alignas(128) PackTile {
 public:
  static constexpr unsigned kPacks = kColumns / kPack;

  __device__ uint4& at(unsigned row, unsigned pack) {
    constexpr unsigned kPeriod = kPacks < 8 ? kPacks : 8;
    return packs_[row][pack ^ (row * kPeriod / 8 % kPeriod)];
  }

  // Calls `visit(i, row, pack)` for the share of one of kThreads neighbours.
  template <unsigned kThreads, typename Visit>
  __device__ static void for_own(Visit visit) {
    static_assert(kThreads % kPacks == 0);
    constexpr unsigned kRowsAtOnce = kThreads / kPacks;
    const unsigned thread = threadIdx.x % kThreads;
    if (kRowsAtOnce > unsigned{kRows} && thread >= kRows * kPacks) return;
#pragma unroll
    for (unsigned i = 0; i * kRowsAtOnce < kRows; ++i)
      visit(i, thread / kPacks + i * kRowsAtOnce, thread % kPacks);
  }

  // Starts to copy from (top, left) on. What lies outside `matrix` becomes zeros.
  template <unsigned kThreads, bool kGoesAlong = false>
  __device__ void fetch(const Matrix& matrix, int top, int left) {
    for_own<kThreads>([&](int /*i*/, int row, int pack) {
      const int column = left + pack * kPack;
      const uint4* const from = pack_at(matrix, top + row, column);
      if constexpr (kGoesAlong) {
        Ampere::copy_along(&at(row, pack), from, is_inside(matrix, top + row, column));
      } else {
        Ampere::copy(&at(row, pack), from, is_inside(matrix, top + row, column));
      }
    });
  }

  // The 16 × 16 block at (row, column), or its transpose, as the left operand of a product,
  template <bool kTransposed>
  __device__ Operand<16> left(int row, int column) {
    return read<kTransposed, !kTransposed>(row, column);
  }
  // or as the right.
  template <bool kTransposed>
  __device__ Operand<16> right(int row, int column) {
    return read<!kTransposed, !kTransposed>(row, column);
  }

 private:
  // Its four quarters come down the rows first, or along them.
  template <bool kFlipped, bool kDownFirst>
  __device__ Operand<16> read(unsigned row, unsigned column) {
    const unsigned lane = threadIdx.x % kWarp;
    const unsigned down = kDownFirst ? lane / 8 % 2 : lane / 16;
    const unsigned along = kDownFirst ? lane / 16 : lane / 8 % 2;
    Operand<16> block;
    load_matrices<kFlipped>(block.words,
                            shared_address(&at(row + down * 8 + lane % 8, column / kPack + along)));
    return block;
  }

  uint4 packs_[kRows][kPacks];
};

// Adds to the 16 columns of `sums` from `column` on.
template <typename T, int kColumns>
__device__ void multiply_add(Strip<kColumns>& sums, int column, const Operand<16>& left,
                             const Operand<16>& right) {
  Ampere::multiply_add<T>(sums.values + column / 2, left.words, right.words);
  Ampere::multiply_add<T>(sums.values + column / 2 + 4, left.words, right.words + 2);
}

// Calls `visit(row, column, pair)` for each two neighbours that this lane has of `strip`.
template <int kColumns, typename Visit>
__device__ void for_pairs(const Strip<kColumns>& strip, Visit visit) {
#pragma unroll
  for (int i = 0; i < Strip<kColumns>::kCount; i += 2) {
    visit(strip_row(half_of(i)), first_column() + column_of(i),
          float2{strip.values[i], strip.values[i + 1]});
  }
}

// A ring has as many stages as the card has room for, and at least two.
inline constexpr int kMostStages = 6;

// Waits for the oldest copies of this thread, in a ring whose other stages, but one, are on their
// way.
template <int kStages = kMostStages>
__device__ void await_stage(int stages) {
  if constexpr (kStages > 2) {
    if (stages < kStages) return await_stage<kStages - 1>(stages);
  }
  Ampere::await_groups<kStages - 2>();
}

// With `fixed` more bytes for each of `resident` thread blocks on a multiprocessor.
inline int stages_that_fit(int stage_bytes, int fixed, int resident) {
  const int room = card_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) / resident -
                   card_attribute(cudaDevAttrReservedSharedMemoryPerBlock);
  return std::min((room - fixed) / stage_bytes, kMostStages);
}

// Calls `start<T, kRank>()`, for the type of `wide` and a padded rank from kLowest to kHighest.
template <int kLowest, int kHighest, typename Start>
void for_type_and_rank(const Matrix& wide, int rank, Start start) {
  if constexpr (kLowest < kHighest) {
    if (rank > kLowest) return for_type_and_rank<2 * kLowest, kHighest>(wide, rank, start);
  }
  if (wide.type == Type::bf16) {
    start.template operator()<__nv_bfloat16, kLowest>();
  } else {
    start.template operator()<__half, kLowest>();
  }
  check_launch("low_rank");
}

// A source turns packs of its inputs into packs of its planes, the wide matrices, in place.
struct Stored {
  static constexpr int kInputs = 1, kPlanes = 1;
};

struct Gated {
  static constexpr int kInputs = 2, kPlanes = 1;

  __device__ static void make(Activation activation, Pack* packs) {
    packs[0] = make_pack(
        [&](int i) { return activate<true>(activation, packs[0][i]).value * packs[1][i]; });
  }
};

// From g, u and dy, to dg, du and y.
struct GatedBackward {
  static constexpr int kInputs = 3, kPlanes = 3;

  __device__ static void make(Activation activation, Pack* packs) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const Curve f = activate<true>(activation, packs[0][i]);
      const float u = packs[1][i];
      const float dy = packs[2][i];
      packs[0][i] = dy * u * f.derivative;
      packs[1][i] = dy * f.value;
      packs[2][i] = f.value * u;
    }
  }
};

// How thread blocks share out bands of columns. Most take a slice of one and stay abreast, which
// suits the memory best. Multiprocessors that are left over take the last steps of all, in turn.
struct Bands {
  int count;
  int first[kMostLowRanks];  // Of each plane.
  int slices;
  int last_steps;   // Of each band.
  int spare_steps;  // For each thread block that takes those.

  // How many thread blocks take some of `band`.
  constexpr int takers(int band) const {
    if (last_steps == 0) return slices;
    const int top = band * last_steps;
    return slices + (top + last_steps - 1) / spare_steps - top / spare_steps + 1;
  }
};

// A thread block takes all planes of a gate, or one of the stored ones.
struct LowRankJob {
  Activation activation;
  Matrix inputs[kMostLowRanks];
  LowRank planes[kMostLowRanks];
  int count;  // Of planes.
  int stages;
  int steps_each;  // For each thread block.
  Bands bands;

  static LowRankJob of(std::span<const LowRank> stored) {
    LowRankJob job{};
    for (const LowRank& one : stored) {
      job.inputs[job.count] = one.wide;
      job.planes[job.count++] = one;
    }
    return job;
  }
  static LowRankJob of(const GateLowRankBackward& whole) {
    return {whole.activation,
            {side_of(whole.gate_up, 0), side_of(whole.gate_up, 1), whole.output_gradient},
            {whole.gate, whole.up, whole.output},
            GatedBackward::kPlanes};
  }
};

// A thread block's share of a job. A stored plane is copied to registers, since reading it by its
// number would stall every step.
template <typename Source>
class Share {
 public:
  __device__ Share(const LowRankJob& job, int own) : job_(job), stored_(job.planes[own]) {}

  __device__ Activation activation() const { return job_.activation; }
  __device__ const Matrix* inputs() const { return kStored ? &stored_.wide : job_.inputs; }
  __device__ const LowRank& plane(int i) const { return kStored ? stored_ : job_.planes[i]; }

 private:
  static constexpr bool kStored = Source::kInputs == 1;

  const LowRankJob& job_;
  const LowRank stored_;
};

__device__ inline std::uint32_t masked(std::uint32_t pair, std::uint32_t verdicts) {
  asm("prmt.b32 %0, %0, 0, 0xbb99;" : "+r"(verdicts));  // Fills each half with its top bit.
  return pair & verdicts;
}

template <typename T, typename Source, int kRows, int kColumns, int kThreads>
struct Slab {
  using Tile = PackTile<kRows, kColumns>;
  static constexpr int kLast = Source::kPlanes - 1;  // Only this plane can have a mask.

  // Of the rows of this thread's packs.
  struct RowKeys {
    std::uint64_t keys[kRows * Tile::kPacks / kThreads];

    __device__ void read(const Share<Source>& share, int top) {
      const LowRank& last = share.plane(kLast);
      if (last.mask.row_keys == nullptr) return;
      Tile::template for_own<kThreads>([&](int i, int row, int /*pack*/) {
        keys[i] = last.mask.row_keys[min(top + row, static_cast<int>(last.wide.rows) - 1)];
      });
    }
  };

  Tile tiles[Source::kInputs];

  template <bool kGoesAlong>
  __device__ void fetch(const Share<Source>& share, int top, int left) {
#pragma unroll
    for (int i = 0; i < Source::kInputs; ++i)
      tiles[i].template fetch<kThreads, kGoesAlong>(share.inputs()[i], top, left);
  }

  // Needs only this thread's copies. The first kWritten planes also go to memory, without a mask.
  template <int kWritten>
  __device__ void make(const Share<Source>& share, int top, int left, const RowKeys& rows) {
    const Mask& mask = share.plane(kLast).mask;
    const Activation activation = share.activation();
    const auto make_own = [&](Activation known) {
      Tile::template for_own<kThreads>([&](int i, int row, int pack) {
        const int column = left + pack * kPack;
        uint4 packs[Source::kInputs];
#pragma unroll
        for (int input = 0; input < Source::kInputs; ++input)
          packs[input] = tiles[input].at(row, pack);
        if constexpr (Source::kInputs > 1) {
          transform(known, packs);
          if (is_inside(share.plane(0).wide, top + row, column)) {
#pragma unroll
            for (int plane = 0; plane < kWritten; ++plane)
              *pack_at(share.plane(plane).wide, top + row, column) = packs[plane];
          }
        }
        if (mask.row_keys != nullptr) {
          const Verdicts kept = mask.of_pack(rows.keys[i], static_cast<unsigned>(column) / kPack);
          uint4& own = packs[kLast];
          own = {masked(own.x, kept.words[0]), masked(own.y, kept.words[1]),
                 masked(own.z, kept.words[2]), masked(own.w, kept.words[3])};
        }
#pragma unroll
        for (int plane = 0; plane < Source::kPlanes; ++plane)
          tiles[plane].at(row, pack) = packs[plane];
      });
    };
    if constexpr (Source::kInputs == 1) {
      if (mask.row_keys != nullptr) make_own(activation);
    } else if (activation == Activation::silu) {
      make_own(Activation::silu);  // As a constant, it saves a quarter of the arithmetic.
    } else {
      make_own(Activation::gelu_tanh);
    }
  }

 private:
  __device__ static void transform(Activation activation, uint4* packs) {
    const Matrix held{.data = packs, .stride = kPack};
    Pack values[Source::kInputs];
#pragma unroll
    for (int input = 0; input < Source::kInputs; ++input) values[input] = load<T>(held, input, 0);
    Source::make(activation, values);
#pragma unroll
    for (int plane = 0; plane < Source::kPlanes; ++plane) store<T>(held, plane, 0, values[plane]);
  }
};

}  // namespace ftune::kernels
