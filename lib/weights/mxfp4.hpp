// MXFP4: each 32 weights of a row are E2M1 codes, with one scale that is a power of two. Files have
// NAME_blocks, two codes to a byte and the first in the low half, and NAME_scales, the exponents.
#pragma once

#include <string>
#include <vector>

#include "ops/four_bit.hpp"
#include "weights/config.hpp"
#include "weights/safetensors.hpp"

namespace ftune {

bool stored_in_mxfp4(const Config& config);

// If `files` hold `name` so, these matrices take its place, as in TensorFiles::split. Whatever they
// say, the packed form is stored row by row.
void split_mxfp4(TensorFiles& files, const std::string& name,
                 const std::vector<TensorFiles::Matrix>& matrices);

// The rest is about one of those matrices.
bool is_mxfp4(const TensorFiles& files, const std::string& name);
bool is_mxfp4_scale(const TensorFiles& files, const std::string& name);
ops::FourBit read_mxfp4(const TensorFiles& files, const std::string& name, Tile rows,
                        at::Device device);

// From uint8 [rows, columns / 2] and [rows, columns / 32], as files have them.
ops::FourBit from_mxfp4(const Tensor& blocks, const Tensor& scales);
// On the meta device.
ops::FourBit meta_mxfp4(std::int64_t rows, std::int64_t columns);

inline constexpr std::int64_t kMxfp4Block = 32;
inline constexpr int kMxfp4ExponentBias = 127;

}  // namespace ftune
