// Skinny GEMM: a linear layer with its adapters, for the few rows of a decoding step.
// lib/ops/skinny.hpp says what the parts mean, and kernels/skinny/ has the kernels.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/fp8.hpp"
#include "kernels/gate.hpp"
#include "kernels/matrix.hpp"

namespace ftune::kernels {

inline constexpr int kMostSkinnyParts = 4;
// Rows in four bits are whole multiples of this long.
inline constexpr int kFourBitUnit = 64;

enum class WeightFormat : std::uint8_t { dense, fp8, four_bit };

// ops::FourBit says what most of these mean. Those for nested scales are null without them.
struct alignas(64) PackedPart {
  std::uint64_t tensor_map[16];  // Of the codes, on Hopper.
  const std::uint8_t* codes;
  const float* table;
  const void* scales;
  const float* group_maxima;
  const float* scale_table;
  const float* offset;
  int block_bits;
};
void map_codes(PackedPart& part, std::int64_t rows, std::int64_t columns);

// A matrix for each run. Its strides are in bytes.
struct Matrices {
  const void* data = nullptr;
  std::int64_t stride = 0;
  std::int64_t run_stride = 0;
};

struct SkinnyPart {
  int outputs;  // 0 for a part that is left out.
  int first_rank;
  int ranks;
  float lora_scale;
};

struct SkinnyShape {
  WeightFormat format;
  int rows;
  int inputs;
  int runs;   // 0 if all rows have one matrix.
  int ranks;  // Of all adapters.
  SkinnyPart parts[kMostSkinnyParts];
};

struct SkinnyMatmul : SkinnyShape {
  Matrix input;
  Fp8 codes;  // Of the input, for weights in FP8.
  const std::int64_t* ends;
  Matrices weights;
  const float* weight_scale;
  const PackedPart* packed;  // On the device: [runs, parts], in place of `weights`.
  bool has_one_table;        // Whether all those parts have the same numbers in theirs.
  Matrices a;
  Matrices b;
  Matrices biases;  // Optional.
  float scale;
  bool gated;
  Activation activation;
  Matrix output;
  void* workspace;
};
void skinny_matmul(const SkinnyMatmul& job, int capability, Stream stream);

// How the work is cut: the same on every card, so that memory can be planned without one.
struct SkinnyTiling {
  static constexpr int kTileOutputs = 128;
  static constexpr int kMostBlocks = 320;
  static constexpr int kStepColumns = 64;  // Or more.

  constexpr explicit SkinnyTiling(const SkinnyShape& shape) {
    // Runs differ in length, so a chunk has room for more than the mean. Weights in four bits are
    // unpacked again for each chunk.
    const int usual = shape.runs == 0 ? shape.rows : 2 * ceiling(shape.rows, shape.runs);
    const int widest = shape.format == WeightFormat::four_bit ? 128 : 64;
    chunk_rows = usual <= 8 ? 8 : std::clamp<int>(std::bit_ceil<unsigned>(usual), 32, widest);
    most_chunks = std::min(ceiling(shape.rows, chunk_rows) + shape.runs, shape.rows);
    for (const SkinnyPart& part : shape.parts) weight_tiles += ceiling(part.outputs, kTileOutputs);
    adapter_tiles = ceiling(shape.ranks, kTileOutputs);
  }

  static constexpr int ceiling(int amount, int unit) { return (amount + unit - 1) / unit; }

  // The workspace has a list of the chunks, and then tiles of partial sums.
  constexpr std::int64_t list_bytes() const { return std::int64_t{512} * (most_chunks / 32 + 1); }
  constexpr std::int64_t tile_bytes() const {
    return std::int64_t{sizeof(float)} * kTileOutputs * chunk_rows;
  }
  constexpr std::int64_t workspace_bytes(int inputs) const {
    const std::int64_t tiles = std::int64_t{most_chunks} * (weight_tiles + adapter_tiles);
    const std::int64_t blocks =
        std::min<std::int64_t>(tiles * ceiling(inputs, kStepColumns), kMostBlocks);
    return list_bytes() + tile_bytes() * (tiles + blocks);
  }

  int chunk_rows = 0;
  int most_chunks = 0;
  int weight_tiles = 0;  // For each chunk. No tile has outputs of two parts.
  int adapter_tiles = 0;
};

}  // namespace ftune::kernels
