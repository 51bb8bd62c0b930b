// A model as data: the blocks that it is made of, their sizes, and their modules' names.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "kernels/gate.hpp"
#include "model/parts.hpp"
#include "model/vision/description.hpp"
#include "ops/delta_net.hpp"
#include "ops/mamba.hpp"
#include "ops/rope.hpp"
#include "ops/route.hpp"

namespace ftune {

// A sigmoid gate on attention's result, and where the input projection has its logits.
enum class OutputGate : std::uint8_t { none, after_each_query, after_values };

struct AttentionShape {
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t head_size = 0;          // Of queries, keys and values.
  std::optional<std::int64_t> window;  // For sliding-window attention.
  OutputGate gate = OutputGate::none;
  bool sinks = false;  // Whether each head has a learned logit that joins its softmax's sum.
  bool values_are_keys = false;  // Before their norms. They have no projection of their own then.
  bool bidirectional_pictures = false;  // Whether a picture's tokens all see one another.
};

struct AttentionDescription {
  AttentionShape shape;
  std::string module;
  NormDescription norm;
  LinearDescription in;  // Queries, keys, values.
  LinearDescription out;
  // Each is as wide as a head, or as all of them.
  std::optional<NormDescription> query_norm;
  std::optional<NormDescription> key_norm;
  std::optional<NormDescription> value_norm;
  // KV sharing: the earlier module whose keys and values it uses. `in` then gives only queries.
  std::optional<std::string> kv_source;
  bool is_kv_source = false;
  std::vector<float> frequencies;  // RoPE's, for each pair of the elements that it rotates.
  double rope_amplitude = 1;
  double scale = 1;
  std::optional<ops::QueryScaling> query_scaling;
  std::optional<NormDescription> branch_norm;  // Of its output.
  std::vector<std::int64_t> rope_axes;  // For M-RoPE: whose position each pair takes in a picture.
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
  // How transformers wants them in a file: one by one, or as [experts, outputs, inputs], or as
  // [experts, inputs, outputs], or as the last unless the shape says that it is the second.
  enum class Stored : std::uint8_t { apart, stacked, transposed, told_by_shape };
  Stored stored = Stored::apart;
  bool bias = false;  // Of all experts as one, under `module` and "_bias".

  // As in "mlp.experts.7.gate_proj".
  std::string module_of(std::int64_t expert, const Projection& part) const;
};

struct LinearPair {
  LinearDescription in;
  LinearDescription out;
};

struct RouterDescription {
  std::string module;
  bool bias = false;
  double logit_scale = 1;
  // The names of optional tensors.
  std::optional<std::string> choice_bias;
  std::optional<std::string> own_norm;       // The weight of a norm that it has for itself.
  std::optional<std::string> expert_scales;  // One factor for each expert's output.
};

// A dense MLP that reads the same stream as the experts. Each of the two has a norm on its branch,
// and their sum a third.
struct MlpBeside {
  MlpDescription mlp;
  NormDescription experts_norm;
  NormDescription sum_norm;
};

struct ExpertsDescription {
  std::string module;
  NormDescription norm;
  RouterDescription router;
  ops::Routing routing;
  ExpertProjection in;
  ExpertProjection out;
  kernels::Activation activation = kernels::Activation::silu;
  std::optional<LinearPair> latent;  // Into the experts' width, and back.
  std::optional<LinearPair> shared;
  std::optional<std::string> shared_gate;  // Gives each token one logit, whose sigmoid scales that.
  std::optional<MlpBeside> beside;
};

struct RecurrentDescription {
  std::string module;
  NormDescription norm;
  LinearDescription in;
  LinearDescription out;
};

struct MambaDescription : RecurrentDescription {
  ops::MambaShape shape;
  bool filter_bias = false;
};

struct DeltaNetDescription : RecurrentDescription {
  ops::DeltaShape shape;
};

struct ShortConvolutionDescription : RecurrentDescription {
  std::int64_t taps = 0;
  bool filter_bias = false;
};

// See model/blocks/per_layer_input.hpp for these two.
struct PerLayerEmbeddingDescription {
  std::string table;
  LinearDescription projection;
  NormDescription norm;         // As wide as one layer's input.
  std::int64_t picture_id = 0;  // The table's row for a picture's tokens.
};

struct PerLayerInputDescription {
  std::string module;
  std::string source;  // The table's module.
  std::int64_t layer = 0;
  LinearDescription in;
  LinearDescription out;
  kernels::Activation activation = kernels::Activation::silu;
  NormDescription branch_norm;
};

// See model/blocks/hyper_connection.hpp.
struct StreamMixerDescription {
  NormDescription norm;  // As wide as all streams.
  LinearDescription in;
  LinearDescription out;
  std::string injection;  // The module that weighs the branch for each stream.
};

using BlockDescription =
    std::variant<AttentionDescription, MlpDescription, ExpertsDescription, MambaDescription,
                 DeltaNetDescription, ShortConvolutionDescription, PerLayerInputDescription>;

std::string_view module_of(const BlockDescription& block);

// See model/blocks/mtp.hpp.
struct MtpDescription {
  std::string prefix;               // Of all its tensors' names.
  std::int64_t stored_modules = 1;  // This describes the first.
  NormDescription embedding_norm;
  NormDescription hidden_norm;
  LinearDescription projection;
  std::vector<BlockDescription> blocks;
  NormDescription final_norm;
  // These are the run's. At a depth of 0 the module is only carried along.
  std::int64_t depth = 0;
  double loss_weight = 0;
};

struct ModelDescription {
  std::int64_t vocabulary = 0;
  std::int64_t width = 0;
  std::string embedding;
  double embedding_scale = 1;
  bool rounds_embedding_scale = false;  // To the type that the model computes in.
  std::optional<NormDescription> embedding_norm;
  std::optional<PerLayerEmbeddingDescription> per_layer_embedding;
  std::vector<BlockDescription> blocks;
  std::int64_t blocks_each_layer = 2;
  // None, or for each layer the name of a constant that multiplies the stream after it.
  std::vector<std::string> layer_scalars;
  // With several residual streams, a mixer for each block, and then one for the head.
  std::int64_t streams = 1;
  std::vector<StreamMixerDescription> stream_mixers;
  NormDescription final_norm;
  std::string head;
  std::optional<MtpDescription> mtp;
  std::optional<vision::Description> tower;
  // Fills that in, with what pictures change in the decoder. Only `see_pictures` calls it, so that
  // a run without any depends on nothing in the tower's config.
  std::function<void(ModelDescription&)> describe_tower;
  bool tied = false;  // Whether the head's weight is the embedding's.
  double logit_scale = 1;
  double logit_cap = 0;
  double balance_weight = 0;   // See model/blocks/balance_loss.hpp.
  bool outgrows_fp16 = false;  // Whether its residual stream does.
  // Beyond this many tokens, the model works in a way that ftune doesn't.
  struct LengthLimit {
    std::int64_t tokens = 0;
    std::string feature;
  };
  std::optional<LengthLimit> longest_sequence;

  std::vector<Renaming> renamed;
  // Beginnings of the names of tensors that take no part here, and are exported as they are.
  std::vector<std::string> carried;

  // Throws InputError if `tokens` are more than `longest_sequence`. `way_on` ends the message.
  void check_length(std::int64_t tokens, std::string_view way_on) const;
  std::int64_t width_of_streams() const { return streams * width; }
  bool has_mamba() const;
  bool sees_pictures() const { return tower && tower->processor; }
  // Makes the tower part of the model, rather than something that it carries along, with room for
  // views of up to `largest_view` pixels. Throws InputError if there is none.
  void see_pictures(const PictureProcessor& processor, std::int64_t largest_view);
  bool trains_mtp() const { return mtp && mtp->depth > 0; }
  // Whether the module or tensor of this name is part of an MTP module that is trained.
  bool is_in_mtp(std::string_view name) const {
    return trains_mtp() && name.starts_with(mtp->prefix);
  }
  // Both of each MoE layer, each with the number of its experts.
  std::vector<std::pair<ExpertProjection, std::int64_t>> expert_projections() const;
  bool carries(std::string_view tensor) const;
  std::string stored_name(const std::string& tensor) const;
};

// The modules that can take a LoRA adapter, in order.
std::vector<std::string> projections(const ModelDescription& model);

}  // namespace ftune
