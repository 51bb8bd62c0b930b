#pragma once

#include <span>

#include "kernels/matrix.hpp"

namespace ftune::kernels {

inline constexpr int kNf4Block = 64;

// Encodes a contiguous matrix as NF4, in blocks of kNf4Block.
struct Quantize {
  Matrix source;
  std::uint8_t* codes;
  float* scales;
};
void quantize(const Quantize& job, Stream stream);

// Encodes scales − offset with the signed dynamic book, in groups of kDynamicBlock.
struct NestScales {
  const float* scales;
  std::int64_t count;
  const float* offset;
  std::uint8_t* codes;
  float* group_maxima;
};
void nest_scales(const NestScales& job, Stream stream);

// ops::FourBit says what the parts mean. The last three are null unless the scales are nested.
struct Dequantize {
  Matrix output;
  bool packable;   // Whether the output can be written in whole packs.
  int block_bits;  // A block has 2^block_bits elements, and no fewer than a pack.
  const std::uint8_t* codes;
  const float* table;
  const void* scales;
  const float* group_maxima;
  const float* scale_table;
  const float* offset;
};
// The outputs have one type.
void dequantize(std::span<const Dequantize> jobs, Stream stream);

}  // namespace ftune::kernels
