// A model as data: the blocks that it is made of, their sizes, and their modules' names.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "kernels/gate.hpp"
#include "ops/mamba.hpp"
#include "ops/rope.hpp"
#include "ops/route.hpp"

namespace ftune {

struct NormDescription {
  std::string module;
  std::int64_t width = 0;
  double epsilon = 0;
  double offset = 0;  // Added to the weight.
};

struct Projection {
  std::string module;
  std::int64_t outputs = 0;
  bool bias = false;
  bool adaptable = true;
};

// Projections of one input, with their outputs side by side.
struct LinearDescription {
  std::int64_t inputs = 0;
  std::vector<Projection> parts;
  double scale = 1;  // Multiplies the whole output.
};

struct AttentionShape {
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_size = 0;          // Of queries, keys and values.
  std::optional<std::int64_t> window;  // For sliding-window attention.
};

struct AttentionDescription {
  AttentionShape shape;
  std::string module;
  NormDescription norm;
  LinearDescription in;  // Queries, keys, values.
  LinearDescription out;
  std::optional<NormDescription> query_norm;
  std::optional<NormDescription> key_norm;
  std::vector<float> frequencies;  // RoPE's, for each pair of a head's elements.
  double scale = 1;
  std::optional<ops::QueryScaling> query_scaling;
  std::optional<NormDescription> branch_norm;  // Of its output.
};

struct MlpDescription {
  std::string module;
  NormDescription norm;
  LinearDescription in;  // Gate, if the activation has one; up.
  LinearDescription out;
  kernels::Activation activation = kernels::Activation::silu;
  std::optional<NormDescription> branch_norm;
};

struct ExpertProjection {
  std::string module;      // Of all experts as one, as in "mlp.experts.gate_up_proj".
  LinearDescription each;  // Its parts have only their last names, as in "gate_proj".
};

struct LinearPair {
  LinearDescription in;
  LinearDescription out;
};

struct ExpertsDescription {
  std::string module;
  NormDescription norm;
  std::string router;
  ops::Routing routing;
  std::optional<std::string> choice_bias;  // The tensor's name.
  ExpertProjection in;
  ExpertProjection out;
  kernels::Activation activation = kernels::Activation::silu;
  std::optional<LinearPair> latent;  // Into the experts' width, and back.
  std::optional<LinearPair> shared;
};

struct MambaDescription {
  std::string module;
  NormDescription norm;
  LinearDescription in;
  LinearDescription out;
  ops::MambaShape shape;
  bool filter_bias = false;
};

using BlockDescription =
    std::variant<AttentionDescription, MlpDescription, ExpertsDescription, MambaDescription>;

std::string_view module_of(const BlockDescription& block);

// Where files spell the beginning of tensors' names otherwise than transformers' modules do.
struct Renaming {
  std::string stored;
  std::string loaded;
};

struct ModelDescription {
  std::int64_t vocabulary = 0;
  std::int64_t width = 0;
  std::string embedding;
  double embedding_scale = 1;
  bool rounds_embedding_scale = false;  // To the type that the model computes in.
  std::vector<BlockDescription> blocks;
  std::int64_t blocks_each_layer = 2;
  NormDescription final_norm;
  std::string head;
  bool tied = false;  // Whether the head's weight is the embedding's.
  double logit_scale = 1;
  double logit_cap = 0;
  double balance_weight = 0;  // See model/blocks/balance_loss.hpp.
  bool outgrows_fp16 = false;

  std::vector<Renaming> renamed;
  // Beginnings of the names of tensors that take no part here, and are exported as they are.
  std::vector<std::string> carried;

  bool has_mamba() const;
  bool carries(std::string_view tensor) const;
  std::string stored_name(const std::string& tensor) const;
};

// The modules that can take a LoRA adapter, in order.
std::vector<std::string> projections(const ModelDescription& model);

}  // namespace ftune
