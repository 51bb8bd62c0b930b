#include <fmt/format.h>

#include "model/families/decoder.hpp"
#include "model/families/families.hpp"
#include "model/families/mamba.hpp"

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

}  // namespace

ModelDescription granite(const Config& config) {
  return with_multipliers(config, {.mlp_bias = config.flag("mlp_bias")});
}

ModelDescription granite4(const Config& config) {
  if (config.number("num_local_experts", 8) != 0)
    config.refuse("num_local_experts", "ftune supports Granite 4 without experts");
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
  return model;
}

}  // namespace ftune::families
