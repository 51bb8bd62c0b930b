// A model names each expert's matrices one by one, where files may hold a projection of all experts
// as one tensor.
#pragma once

#include <vector>

#include "model/description.hpp"
#include "weights/folder.hpp"
#include "weights/safetensors.hpp"

namespace ftune {

// From here on, `files` has each matrix under its own name.
void unstack_experts(TensorFiles& files, const ModelDescription& model);

// Puts together those of `tensors` that transformers loads only as one.
void stack_experts(std::vector<OutputTensor>& tensors, const ModelDescription& model);

}  // namespace ftune
