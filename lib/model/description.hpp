// A model as data: the blocks that it is made of, their sizes, and their modules' names.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "kernels/gate.hpp"

namespace ftune {

struct NormDescription {
  std::string module;
  std::int64_t width = 0;
  double epsilon = 0;
};

struct Projection {
  std::string module;
  std::int64_t outputs = 0;
  bool bias = false;
};

// Projections of one input, with their outputs side by side.
struct LinearDescription {
  std::int64_t inputs = 0;
  std::vector<Projection> parts;
  double scale = 1;  // Multiplies the whole output.
};

struct AttentionDescription {
  std::string module;
  NormDescription norm;
  LinearDescription in;  // Queries, keys, values.
  LinearDescription out;
  std::optional<NormDescription> query_norm;
  std::optional<NormDescription> key_norm;
  std::vector<float> frequencies;  // Of the rotary positions: half as many as a head is wide.
  double scale = 1;
  std::optional<std::int64_t> window;
};

struct MlpDescription {
  std::string module;
  NormDescription norm;
  LinearDescription in;  // Gate, up.
  LinearDescription out;
  kernels::Activation activation = kernels::Activation::silu;
};

using BlockDescription = std::variant<AttentionDescription, MlpDescription>;

struct ModelDescription {
  std::int64_t vocabulary = 0;
  std::int64_t width = 0;
  std::string embedding;
  double embedding_scale = 1;
  std::vector<BlockDescription> blocks;
  std::int64_t blocks_each_layer = 2;
  NormDescription final_norm;
  std::string head;
  bool tied = false;  // Whether the head's weight is the embedding's.
  double logit_scale = 1;
  double logit_cap = 0;
};

// The modules that can take a LoRA adapter, in order.
std::vector<std::string> projections(const ModelDescription& model);

}  // namespace ftune
