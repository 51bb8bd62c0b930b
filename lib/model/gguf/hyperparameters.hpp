#pragma once

#include "model/description.hpp"
#include "model/gguf/architecture.hpp"
#include "model/gguf/metadata.hpp"
#include "weights/config.hpp"

namespace ftune::gguf {

// The keys that give a model's sizes and constants, but for RoPE's, and without the architecture's
// name. `config` is that of the text half.
Metadata hyperparameters(const Architecture& architecture, const Config& config,
                         const ModelDescription& model);

}  // namespace ftune::gguf
