// Writing a GGUF file, a few MiB at a time, and reading its matrices back.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "gguf/file_type.hpp"
#include "model/gguf/layout.hpp"
#include "model/model.hpp"
#include "support/files.hpp"
#include "weights/folder.hpp"

namespace ftune::gguf {

// By name, the model's weights that a file holds without rounding, in fp32 on the CPU.
using ExactWeights = std::map<std::string, Tensor>;

// `weights` are those of a model with no adapters. Throws InputError if one is beyond what the type
// can hold.
ExactWeights write_model(const Path& file, const Layout& layout, FileType type,
                         const std::vector<OutputTensor>& weights);

// The model that `write_model` left in `file`, with its matrices as ggml reads them.
Model read_model(const Path& file, const Layout& layout, const ExactWeights& exact,
                 at::TensorOptions options);

}  // namespace ftune::gguf
