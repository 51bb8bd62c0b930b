// Weights stored in FP8, as transformers has them: NAME times NAME_scale_inv, which is one number
// or a grid of them over blocks whose sides are powers of two.
#pragma once

#include <string>

#include "weights/safetensors.hpp"

namespace ftune {

// Some rows of a weight: a view if it is stored plainly, and fp32 numbers if in FP8.
Tensor read_rows(const TensorFiles& files, const std::string& name, Tile rows);

// Whether a tensor only serves an FP8 weight.
bool is_fp8_scale(const TensorFiles& files, const std::string& name);

}  // namespace ftune
