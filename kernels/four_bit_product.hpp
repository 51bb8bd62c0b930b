#pragma once

#include "kernels/matrix.hpp"

namespace ftune::kernels {

inline constexpr int kMostPackedParts = 3;

// Widths must be multiples of this, and so must the blocks that share a scale.
inline constexpr int kProductUnit = 64;

// ops::FourBit says what the parts mean. The last three are null unless the scales are nested.
struct PackedPart {
  int rows;  // 0 for a part that is left out.
  int block_bits;
  const std::uint8_t* codes;
  const float* table;
  const void* scales;
  const float* group_maxima;
  const float* scale_table;
  const float* offset;
};

// output = scale · input · [parts | border]ᵀ + keep · output, with the parts one below the other.
struct FourBitProduct {
  Matrix input;
  PackedPart parts[kMostPackedParts];  // NOLINT(*-avoid-c-arrays): kernels index it.
  Matrix border;
  float scale;
  float keep;
  Matrix output;
};
void four_bit_product(const FourBitProduct& job, int capability, Stream stream);

}  // namespace ftune::kernels
