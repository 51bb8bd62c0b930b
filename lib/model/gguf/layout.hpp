#pragma once

#include "model/description.hpp"
#include "model/gguf/metadata.hpp"
#include "model/gguf/tensors.hpp"
#include "weights/config.hpp"

namespace ftune::gguf {

// A model as a GGUF file has it, less its tokenizer.
struct Layout {
  Metadata keys;
  Tensors tensors;
  ModelDescription model;  // What llama.cpp makes of the file.

  // Gives the head a matrix of its own, unless it has one.
  void untie();
};

// Needs no weights. Throws InputError for a model that llama.cpp can't run.
Layout layout_of(const Config& config, ModelDescription model);

}  // namespace ftune::gguf
