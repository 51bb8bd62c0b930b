#include <map>
#include <string>

#include <fmt/format.h>

#include "model/families/decoder.hpp"
#include "model/families/families.hpp"
#include "model/families/mamba.hpp"

namespace ftune::families {
namespace {

constexpr auto kActivation = kernels::Activation::relu_squared;

// A letter for each layer. `part` begins the keys' names.
std::string pattern_of(const Config& config, const std::string& part) {
  const std::string key = part + "layers_block_type";
  if (!config.is_set(key)) return config.text(part + "hybrid_override_pattern");
  const std::map<std::string, char> letters{{"mamba", 'M'},     {"linear_attention", 'M'},
                                            {"attention", '*'}, {"full_attention", '*'},
                                            {"mlp", '-'},       {"moe", 'E'}};
  std::string pattern;
  for (const std::string& type : config.texts(key)) {
    if (!letters.contains(type))
      config.refuse(key, fmt::format("this family has no {} layers", type));
    pattern += letters.at(type);
  }
  return pattern;
}

// What all kinds of layer have.
struct Layer {
  const Config& config;
  std::string name;
  NormDescription norm;

  LinearPair there_and_back(const std::string& in, const std::string& out,
                            std::int64_t inner) const {
    const bool bias = config.flag("mlp_bias");
    return {{norm.width, {{name + in, inner, bias}}}, {inner, {{name + out, norm.width, bias}}}};
  }
};

MlpDescription mlp(const Layer& layer) {
  const auto [in, out] =
      layer.there_and_back(".up_proj", ".down_proj", layer.config.size("intermediate_size"));
  return {layer.name, layer.norm, in, out, kActivation};
}

// It knows positions only through the Mamba layers.
AttentionDescription attention(const Layer& layer) {
  AttentionDescription block = describe_attention(
      layer.config, {.default_kv_heads = 8, .default_head_size = 128}, layer.name, layer.norm);
  remove_rope(block);
  return block;
}

MambaDescription mamba(const Layer& layer) {
  const auto& [config, name, norm] = layer;
  const auto size = [&config = config](const char* key, const char* older, std::int64_t otherwise) {
    return config.size(older, config.size(key, otherwise));
  };
  const ops::MambaShape shape{.heads = config.size("mamba_num_heads", 128),
                              .head_size = config.size("mamba_head_dim", 64),
                              .groups = size("n_groups", "mamba_n_groups", 8),
                              .state_size = config.size("ssm_state_size", 128),
                              .taps = size("conv_kernel", "mamba_d_conv", 4)};
  if (shape.heads % shape.groups != 0) config.refuse("n_groups", "expected a divisor of the heads");
  MambaDescription block = describe_mamba(config, name, norm, shape, config.flag("use_bias"));
  block.filter_bias = config.flag("mamba_conv_bias", config.flag("use_conv_bias", true));
  // PEFT refuses an adapter there, since fused kernels would pass it by.
  block.out.parts.front().adaptable = false;
  return block;
}

ops::Routing routing_of(const Config& config) {
  const ops::Routing routing{.experts = config.size("n_routed_experts", 8),
                             .chosen = config.size("num_experts_per_tok", 2),
                             .sigmoid = true,
                             .normalizes = config.flag("norm_topk_prob", true),
                             .scale = config.number("routed_scaling_factor", 1),
                             .groups = config.size("n_group", 1),
                             .kept_groups = config.size("topk_group", 1)};
  const std::int64_t each_group = routing.experts / routing.groups;
  if (routing.experts % routing.groups != 0 || each_group < 2)
    config.refuse("n_group", "expected equal groups of two experts or more");
  if (routing.kept_groups > routing.groups) config.refuse("topk_group", "expected at most n_group");
  if (routing.chosen > routing.kept_groups * each_group)
    config.refuse("num_experts_per_tok", "the chosen groups have fewer experts than that");
  return routing;
}

ExpertsDescription experts(const Layer& layer) {
  const auto& [config, name, norm] = layer;
  const std::int64_t width = config.size("moe_latent_size", norm.width);
  const std::int64_t inner = config.size("moe_intermediate_size");
  ExpertsDescription block{
      .module = name,
      .norm = norm,
      .router = {.module = name + ".gate", .choice_bias = name + ".gate.e_score_correction_bias"},
      .routing = routing_of(config),
      .in = {name + ".experts.up_proj", {width, {{"up_proj", inner}}}},
      .out = {name + ".experts.down_proj", {inner, {{"down_proj", width}}}},
      .activation = kActivation,
      .shared = layer.there_and_back(".shared_experts.up_proj", ".shared_experts.down_proj",
                                     config.size("moe_shared_expert_intermediate_size"))};
  if (config.has("moe_latent_size"))
    block.latent = layer.there_and_back(".fc1_latent_proj", ".fc2_latent_proj", width);
  return block;
}

// The layers of the model or of its MTP module, whose names begin with `root`.
std::vector<BlockDescription> layers_of(const Config& config, const std::string& part,
                                        const std::string& root, const NormDescription& norm) {
  const std::string key = part + "hybrid_override_pattern";
  std::vector<BlockDescription> blocks;
  for (const char letter : pattern_of(config, part)) {
    const std::string name = fmt::format("{}.layers.{}", root, blocks.size());
    const Layer layer{config, name + ".mixer", renamed(norm, name + ".norm")};
    switch (letter) {
      case 'M': blocks.emplace_back(mamba(layer)); break;
      case '*': blocks.emplace_back(attention(layer)); break;
      case '-': blocks.emplace_back(mlp(layer)); break;
      case 'E': blocks.emplace_back(experts(layer)); break;
      default: config.refuse(key, "expected only M, *, - and E");
    }
  }
  if (blocks.empty()) config.refuse(key, "expected at least one layer");
  return blocks;
}

// Its first layer holds what comes before the blocks, and its last the norm after them.
std::optional<MtpDescription> mtp_of(const Config& config, const NormDescription& norm) {
  if (!config.is_set("num_nextn_predict_layers") ||
      (!config.is_set("mtp_layers_block_type") && !config.is_set("mtp_hybrid_override_pattern")))
    return std::nullopt;
  const std::vector<BlockDescription> blocks = layers_of(config, "mtp_", "mtp", norm);
  return MtpDescription{
      .prefix = "mtp.",
      .stored_modules = config.size("num_nextn_predict_layers"),
      .embedding_norm = renamed(norm, "mtp.layers.0.enorm"),
      .hidden_norm = renamed(norm, "mtp.layers.0.hnorm"),
      .projection = {2 * norm.width, {{"mtp.layers.0.eh_proj", norm.width}}},
      .blocks = blocks,
      .final_norm = renamed(norm, fmt::format("mtp.layers.{}.final_layernorm", blocks.size() - 1))};
}

}  // namespace

ModelDescription nemotron_h(const Config& config) {
  if (config.text("mlp_hidden_act", "relu2") != "relu2")
    config.refuse("mlp_hidden_act", "ftune supports relu2 in this family");
  if (config.text("mamba_hidden_act", "silu") != "silu")
    config.refuse("mamba_hidden_act", "ftune supports silu");
  const std::int64_t width = config.size("hidden_size");
  const double epsilon = config.number("layer_norm_epsilon", 1e-5);
  ModelDescription model{.vocabulary = config.size("vocab_size"),
                         .width = width,
                         .embedding = "model.embeddings",
                         .blocks_each_layer = 1,
                         .final_norm = {"model.norm_f", width, epsilon},
                         .head = "lm_head",
                         .tied = config.flag("tie_word_embeddings"),
                         .renamed = {{"backbone.", "model."}},
                         .carried = {"mtp."}};
  model.blocks = layers_of(config, "", "model", model.final_norm);
  model.mtp = mtp_of(config, model.final_norm);
  return model;
}

}  // namespace ftune::families
