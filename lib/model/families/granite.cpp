#include <fmt/format.h>

#include "model/families/decoder.hpp"
#include "model/families/families.hpp"
#include "model/families/mamba.hpp"
#include "model/families/moe.hpp"

namespace ftune::families {
namespace {

ModelDescription with_multipliers(const Config& config, Decoder decoder) {
  decoder.qkv_bias = decoder.out_bias = config.flag("attention_bias");
  decoder.attention_scale = config.number("attention_multiplier", 1);
  decoder.branch_scale = config.number("residual_multiplier", 1);
  ModelDescription model = describe_decoder(config, decoder);
  model.embedding_scale = config.number("embedding_multiplier", 1);
  model.logit_scale = 1 / config.number("logits_scaling", 1);
  return model;
}

MambaDescription mamba(const Config& config, const std::string& name,
                       const AttentionDescription& replaced) {
  if (config.size("mamba_n_groups", 1) != 1) config.refuse("mamba_n_groups", "ftune supports 1");
  if (config.text("hidden_act", "silu") != "silu")
    config.refuse("hidden_act", "ftune supports silu");
  const std::int64_t heads = config.size("mamba_n_heads", 128);
  const std::int64_t inner = config.size("mamba_expand", 2) * replaced.norm.width;
  if (inner % heads != 0)
    config.refuse("mamba_n_heads", "expected a divisor of mamba_expand · hidden_size");
  MambaDescription block = describe_mamba(config, name, replaced.norm,
                                          {.heads = heads,
                                           .head_size = inner / heads,
                                           .groups = 1,
                                           .state_size = config.size("mamba_d_state", 256),
                                           .taps = config.size("mamba_d_conv", 4)},
                                          config.flag("mamba_proj_bias"));
  block.out.scale = replaced.out.scale;
  block.filter_bias = config.flag("mamba_conv_bias", true);
  return block;
}

// `mlp` becomes their shared expert.
ExpertsDescription experts(const Config& config, const std::string& module,
                           const MlpDescription& mlp) {
  ExpertsDescription block =
      gated_experts(module + ".experts", mlp.norm, config.size("intermediate_size"));
  block.module = module;
  block.router = {module + ".router"};
  block.routing = top_k_routing(config, "num_local_experts", "num_experts_per_tok");
  block.routing.scale = mlp.out.scale;
  block.in.stored = block.out.stored = ExpertProjection::Stored::stacked;
  block.activation = mlp.activation;
  block.shared = {mlp.in, mlp.out};
  return block;
}

void add_experts(ModelDescription& model, const Config& config) {
  for (std::size_t layer = 0; 2 * layer < model.blocks.size(); ++layer) {
    const std::string module = fmt::format("model.layers.{}.block_sparse_moe", layer);
    BlockDescription& second = model.blocks[2 * layer + 1];
    second = experts(config, module, std::get<MlpDescription>(second));
    model.renamed.insert(model.renamed.end(),
                         {{module + ".input_linear.weight", module + ".experts.gate_up_proj"},
                          {module + ".output_linear.weight", module + ".experts.down_proj"},
                          {module + ".router.layer.", module + ".router."}});
  }
  model.balance_weight = balance_weight(config);
}

}  // namespace

ModelDescription granite(const Config& config) {
  return with_multipliers(config, {.mlp_bias = config.flag("mlp_bias")});
}

ModelDescription granite4(const Config& given) {
  const Config config =
      given.with_defaults(R"({"num_local_experts": 8, "num_experts_per_tok": 2})");
  ModelDescription model = with_multipliers(config, {.mlp = ".shared_mlp",
                                                     .mlp_size_key = "shared_intermediate_size",
                                                     .has_layers_without_rope = true});
  const std::vector<std::string> types = config.texts("layer_types");
  if (!types.empty() && 2 * types.size() != model.blocks.size())
    config.refuse("layer_types", "expected one for each layer");
  for (std::size_t layer = 0; 2 * layer < model.blocks.size(); ++layer) {
    auto& attention = std::get<AttentionDescription>(model.blocks[2 * layer]);
    auto& mlp = std::get<MlpDescription>(model.blocks[2 * layer + 1]);
    fuse_parts(mlp.in, mlp.module + ".input_linear");
    fuse_parts(mlp.out, mlp.module + ".output_linear");
    if (config.text("position_embedding_type", "") != "rope") remove_rope(attention);
    const std::string type = types.empty() ? "mamba" : types[layer];
    if (type == "mamba" || type == "linear_attention") {
      model.blocks[2 * layer] =
          mamba(config, fmt::format("model.layers.{}.mamba", layer), attention);
    } else if (type != "attention" && type != "full_attention") {
      config.refuse("layer_types", fmt::format("this family has no {} layers", type));
    }
  }
  if (config.number("num_local_experts", 0) != 0) add_experts(model, config);
  return model;
}

}  // namespace ftune::families
