#include <algorithm>

#include "model/families/decoder.hpp"
#include "model/families/families.hpp"

namespace ftune::families {
namespace {

ExpertsDescription experts_for(const MlpDescription& mlp, const Config& config) {
  const std::int64_t width = mlp.norm.width;
  const std::int64_t inner = config.size("moe_intermediate_size", 768);
  const std::string& name = mlp.module;
  const char* count = config.has("num_local_experts") ? "num_local_experts" : "num_experts";
  const ops::Routing routing{.experts = config.size(count, 128),
                             .chosen = config.size("num_experts_per_tok", 8),
                             .normalizes = config.flag("norm_topk_prob")};
  if (routing.chosen > routing.experts)
    config.refuse("num_experts_per_tok", "there are fewer experts than that");
  return {
      .module = name,
      .norm = mlp.norm,
      .router = name + ".gate",
      .routing = routing,
      .in = {name + ".experts.gate_up_proj", {width, {{"gate_proj", inner}, {"up_proj", inner}}}},
      .out = {name + ".experts.down_proj", {inner, {{"down_proj", width}}}},
      .activation = mlp.activation};
}

// In this family PEFT takes any target that ends in gate_proj, up_proj or down_proj for the
// experts.
void forbid_adapters(MlpDescription& mlp) {
  for (LinearDescription* linear : {&mlp.in, &mlp.out}) {
    for (Projection& part : linear->parts) part.adaptable = false;
  }
}

}  // namespace

ModelDescription qwen3_moe(const Config& config) {
  const std::int64_t layers = config.size("num_hidden_layers");
  ModelDescription model = describe_decoder(
      config, {.default_kv_heads = 4,
               .qkv_bias = config.flag("attention_bias"),
               .out_bias = config.flag("attention_bias"),
               .head_norms = true,
               .windows = Windows(layers, config.flag("use_sliding_window") ? sliding_window(config)
                                                                            : std::nullopt)});
  const std::vector<std::int32_t> dense = config.ids("mlp_only_layers");
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    BlockDescription& block = model.blocks[2 * layer + 1];
    if (std::ranges::count(dense, layer) > 0 ||
        (layer + 1) % config.size("decoder_sparse_step", 1) != 0) {
      forbid_adapters(std::get<MlpDescription>(block));
      continue;
    }
    block = experts_for(std::get<MlpDescription>(block), config);
    if (config.flag("output_router_logits"))
      model.balance_weight = config.number("router_aux_loss_coef", 0.001);
  }
  return model;
}

}  // namespace ftune::families
