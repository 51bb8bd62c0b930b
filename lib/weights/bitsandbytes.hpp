// The 4-bit weights of a checkpoint that bitsandbytes wrote. `name` is always the weight's own,
// such as model.layers.0.mlp.up_proj.weight.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "ops/four_bit.hpp"
#include "weights/safetensors.hpp"

namespace ftune {

// Decided by the tensors that are there. A config's list of skipped modules can be wrong.
bool is_four_bit(const TensorFiles& files, const std::string& name);

// `name` and those of its companions that are there.
std::vector<std::string> four_bit_tensors(const TensorFiles& files, const std::string& name);

// Its rows and columns.
std::vector<std::int64_t> four_bit_shape(const TensorFiles& files, const std::string& name);

// A copy on `device`; on the meta device, only its sizes. Throws InputError unless the tensors
// make up an NF4 or FP4 matrix of this shape.
ops::FourBit read_four_bit(const TensorFiles& files, const std::string& name, std::int64_t rows,
                           std::int64_t columns, at::Device device);

}  // namespace ftune
