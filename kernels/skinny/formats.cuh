// How weights in each format pass through shared memory in portable.cu, and become operands of
// mma.sync.
//
// The weights are the left operand, and the input's rows the right. A sum doesn't care in which
// order its columns come, as long as both factors agree, so a lane simply takes whole packs of
// each. A slice is the eight columns of each lane in a quad.
#pragma once

#include "kernels/code_book.hpp"
#include "kernels/fp8/codes.cuh"
#include "kernels/skinny/work.cuh"

namespace ftune::kernels::skinny {

// Half of a thread block fetches weights, and the other half inputs.
inline constexpr int kWarps = kTileStrips;
inline constexpr int kThreads = kWarps * kWarp;
inline constexpr int kFetchers = kThreads / 2;

__device__ inline int place_in_quad() { return threadIdx.x % kQuad; }

// Some rows in global memory.
struct Source {
  const char* data;
  int64_t stride;
  int rows;
  int bytes;  // Of each.
};

// One step's columns of some rows. Packs are swizzled so that two neighbouring rows, read by a
// quad each, fall in different banks.
template <int kRows, int kPacks>
class Panel {
 public:
  static constexpr int kBytes = kPacks * sizeof(uint4);

  __device__ uint4 at(int row, int pack) const { return packs_[row][place(row, pack)]; }

  // Fills up with zeros, to the end of the step and of the last strip.
  template <typename Card>
  __device__ void fetch(const Source& source, int step) {
    constexpr int kRowsAtOnce = kFetchers / kPacks;
    const int pack = threadIdx.x % kPacks;
    const int first = threadIdx.x % kFetchers / kPacks;
    const int byte = step * kBytes + pack * sizeof(uint4);
    const int present = byte < source.bytes ? source.rows : 0;
    const int end = min(kRows, ceiling(source.rows, kStripRows) * kStripRows);
    const char* from = source.data + first * source.stride + byte;
#pragma unroll
    for (int i = 0; i < ceiling(kRows, kRowsAtOnce); ++i, from += kRowsAtOnce * source.stride) {
      const int row = first + i * kRowsAtOnce;
      if (Card::kStages == 1 ? row >= kRows : row >= end) continue;
      Card::copy(&packs_[row][place(first, pack)], reinterpret_cast<const uint4*>(from),
                 row < present);
    }
  }

 private:
  __device__ static int place(int row, int pack) {
    if constexpr (kPacks == 8) return pack ^ (row % 2 * 4);
    return kPacks == 16 ? pack ^ (pack / 8 * 2) ^ (row % 2) : pack;
  }

  uint4 packs_[kRows][kPacks];
};

// Weights and inputs of one type, with nothing beside them.
template <typename Stored>
struct Plain {
  static constexpr int kColumns = 128 / sizeof(Stored);  // In a step.
  static constexpr int kInputBytes = sizeof(Stored);     // For each column.

  template <int kRows>
  struct Stage {
    Panel<kTileOutputs, 8> weights;
    Panel<kRows, 8> inputs;
  };

  struct Fetcher {
    __device__ void start(const Work& work, const Term& term, const Tile& tile) {
      source = {row_of<char>(term.weights, tile.chunk.run, tile.part_start + tile.first),
                term.weights.stride, tile.outputs, work.inputs * kInputBytes};
    }
    template <typename Card, typename Into>
    __device__ void fetch(Into& stage, int step) const {
      stage.weights.template fetch<Card>(source, step);
    }

    Source source;
  };

  __device__ void start(const Work& /*work*/, const Term& /*term*/, const Tile& /*tile*/) {}
};

template <typename T>
struct Dense : Plain<T> {
  using Number = T;

  struct Row {
    __device__ uint4 slice(int i) const { return packs[i]; }
    uint4 packs[2];
  };

  template <typename Stage>
  __device__ Row weights(const Stage& stage, int row, int /*step*/) const {
    return {
        {stage.weights.at(row, place_in_quad()), stage.weights.at(row, kQuad + place_in_quad())}};
  }
  template <typename Stage>
  __device__ static uint4 input(const Stage& stage, int row, int slice) {
    return stage.inputs.at(row, slice * kQuad + place_in_quad());
  }
};

// Both factors are widened to fp16, each kWidening times too small.
struct InFp8 : Plain<std::uint8_t> {
  using Number = __half;

  __device__ static uint4 widened(const uint4& pack, int half) {
    const std::uint32_t low = half == 0 ? pack.x : pack.z;
    const std::uint32_t high = half == 0 ? pack.y : pack.w;
    return {widen(low, false), widen(low, true), widen(high, false), widen(high, true)};
  }

  struct Row {
    __device__ uint4 slice(int i) const { return widened(packs[i / 2], i % 2); }
    uint4 packs[2];
  };

  template <typename Stage>
  __device__ Row weights(const Stage& stage, int row, int /*step*/) const {
    return {
        {stage.weights.at(row, place_in_quad()), stage.weights.at(row, kQuad + place_in_quad())}};
  }
  template <typename Stage>
  __device__ static uint4 input(const Stage& stage, int row, int slice) {
    return widened(stage.inputs.at(row, slice / 2 * kQuad + place_in_quad()), slice % 2);
  }
};

// The weights are rounded exactly as four_bit.cu rounds them, so sampling sees the matrix that
// training does. Looking their codes up in shared memory is the bound.
template <typename T>
class InFourBits {
 public:
  using Number = T;
  static constexpr int kColumns = 2 * kFourBitUnit;
  static constexpr int kInputBytes = sizeof(T);

  // Of kFourBitUnit weights. A copy moves no less than a word, so a nested scale's code comes with
  // its neighbours.
  struct alignas(8) Scale {
    std::uint32_t codes;
    float factor;  // The scale, or its group's maximum.
  };

  template <int kRows>
  struct Stage {
    Panel<kTileOutputs, 4> weights;
    Panel<kRows, 16> inputs;
    Scale scales[kTileOutputs][2];
  };

  struct Fetcher {
    __device__ void start(const Work& work, const Term& term, const Tile& tile) {
      const PackedPart& part = tile.packed(term);
      const int bytes = work.inputs / 2;
      source = {reinterpret_cast<const char*>(part.codes) + int64_t{tile.first} * bytes, bytes,
                tile.outputs, bytes};
      nested = part.group_maxima != nullptr;
      codes = static_cast<const std::uint32_t*>(part.scales);
      factors = nested ? part.group_maxima : static_cast<const float*>(part.scales);
      block_bits = part.block_bits;
      first = tile.first;
    }

    template <typename Card, int kRows>
    __device__ void fetch(Stage<kRows>& stage, int step) const {
      stage.weights.template fetch<Card>(source, step);
      const unsigned inputs = 2 * source.bytes;
      const unsigned column = step * kColumns + threadIdx.x % 2 * kFourBitUnit;
#pragma unroll
      for (int skipped = 0; skipped < kTileOutputs; skipped += kFetchers / 2) {
        const int row = skipped + threadIdx.x % kFetchers / 2;
        const bool present = row < source.rows && column < inputs;
        const unsigned block = ((first + row) * inputs + column) >> block_bits;
        Scale& scale = stage.scales[row][threadIdx.x % 2];
        Card::copy(&scale.codes, codes + block / 4, present && nested);
        Card::copy(&scale.factor, factors + (nested ? block / kDynamicBlock : block), present);
      }
    }

    Source source;
    const std::uint32_t* codes;
    const float* factors;
    int block_bits;
    int first;
    bool nested;
  };

  // The next step's barrier publishes the tables.
  __device__ void start(const Work& work, const Term& term, const Tile& tile) {
    first_ = tile.first;
    inputs_ = work.inputs;
    const PackedPart* const part = &tile.packed(term);
    if (part == part_) return;
    part_ = part;
    nested_ = part->group_maxima != nullptr;
    block_bits_ = part->block_bits;
    offset_ = nested_ ? *part->offset : 0;
    static_assert(kThreads == kDynamicBlock);
    const float weight = part->table[threadIdx.x % 16];
    const float scale = nested_ ? part->scale_table[threadIdx.x] : 1;
    __syncthreads();
    if (threadIdx.x < 16) tables().weights[threadIdx.x] = weight;
    tables().scales[threadIdx.x] = scale;
  }

  struct Row {
    __device__ uint4 slice(int i) const {
      const std::uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
      // Each byte of these is the offset of an entry in the table.
      const std::uint32_t even = words[i] >> 2 & 0x3c3c3c3c;
      const std::uint32_t odd = words[i] << 2 & 0x3c3c3c3c;
      const auto* const table = reinterpret_cast<const char*>(tables().weights);
      Strip<16> weights;
      weights.update([&](float /*unset*/, int j) {
        const std::uint32_t offset = __byte_perm(j % 2 == 0 ? even : odd, 0, 0x4440 + j / 2);
        return *reinterpret_cast<const float*>(table + offset) * scale;
      });
      const Operand<16> rounded = round_to<T>(weights);
      return {rounded.words[0], rounded.words[1], rounded.words[2], rounded.words[3]};
    }

    uint4 codes;
    float scale;
  };

  template <typename From>
  __device__ Row weights(const From& stage, int row, int step) const {
    const unsigned column = step * kColumns + place_in_quad() * (kColumns / kQuad);
    const unsigned block = ((first_ + row) * inputs_ + column) >> block_bits_;
    const Scale scale = stage.scales[row][place_in_quad() / 2];
    const float share = tables().scales[scale.codes >> block % 4 * 8 & 255];
    return {stage.weights.at(row, place_in_quad()), __fmul_rn(share, scale.factor) + offset_};
  }
  template <typename From>
  __device__ static uint4 input(const From& stage, int row, int slice) {
    return stage.inputs.at(row, place_in_quad() * 4 + slice);
  }

 private:
  struct Tables {
    float weights[16];
    float scales[kDynamicBlock];
  };
  __device__ static Tables& tables() {
    __shared__ Tables shared;
    return shared;
  }

  const PackedPart* part_ = nullptr;
  unsigned first_ = 0;
  unsigned inputs_ = 0;
  int block_bits_ = 0;
  float offset_ = 0;
  bool nested_ = false;
};

}  // namespace ftune::kernels::skinny
