// RoPE and the scale of attention, in the terms that llama.cpp has for them.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "model/description.hpp"
#include "model/gguf/architecture.hpp"
#include "model/gguf/metadata.hpp"
#include "weights/config.hpp"

namespace ftune::gguf {

struct RopeTerms {
  Metadata keys;                                      // Without the architecture's name.
  std::map<std::string, std::vector<float>> factors;  // Tensors that divide the frequencies.
  // For each layer, what the queries' norm must be multiplied by to give the model's own scale.
  std::vector<double> query_gains;
};

// `config` is that of the text half. If llama.cpp can only come close to the model's frequencies,
// this warns, and gives `model` the ones that it has. Throws InputError if it can't come close.
RopeTerms state_rope(const Architecture& architecture, const Config& config,
                     ModelDescription& model);

}  // namespace ftune::gguf
