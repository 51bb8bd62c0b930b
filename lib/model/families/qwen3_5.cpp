// Qwen3.5, 3.6 and 3.8, dense and MoE. Most layers have Gated DeltaNet in place of attention.
#include "model/families/qwen3_5.hpp"

#include <fmt/format.h>

#include "model/families/decoder.hpp"
#include "model/families/families.hpp"
#include "model/families/moe.hpp"
#include "model/families/towers.hpp"
#include "model/families/wrapper.hpp"
#include "support/json.hpp"

namespace ftune::families {
namespace {

constexpr std::string_view kDefaults = R"({
  "intermediate_size": 12288, "head_dim": 256, "partial_rotary_factor": 0.25,
  "full_attention_interval": 4, "linear_conv_kernel_dim": 4,
  "linear_num_key_heads": 16, "linear_key_head_dim": 128,
  "linear_num_value_heads": 32, "linear_value_head_dim": 128,
  "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
  "shared_expert_intermediate_size": 512})";

DeltaNetDescription delta_net(const Config& config, const std::string& name,
                              const NormDescription& norm) {
  const ops::DeltaShape shape{.key_heads = config.size("linear_num_key_heads"),
                              .key_size = config.size("linear_key_head_dim"),
                              .value_heads = config.size("linear_num_value_heads"),
                              .value_size = config.size("linear_value_head_dim"),
                              .taps = config.size("linear_conv_kernel_dim"),
                              .epsilon = norm.epsilon};
  if (shape.value_heads % shape.key_heads != 0)
    config.refuse("linear_num_key_heads", "expected a divisor of linear_num_value_heads");
  return {{.module = name,
           .norm = norm,
           .in = {norm.width,
                  {{name + ".in_proj_z", shape.outputs()},
                   {name + ".in_proj_qkv", shape.channels()},
                   {name + ".in_proj_b", shape.value_heads},
                   {name + ".in_proj_a", shape.value_heads}}},
           .out = {shape.outputs(), {{name + ".out_proj", norm.width}}}},
          shape};
}

ExpertsDescription experts(const Config& config, const MlpDescription& mlp) {
  ExpertsDescription block = experts_in_place_of(mlp, config);
  block.routing.normalizes = true;
  block.in.stored = block.out.stored = ExpertProjection::Stored::stacked;
  block.shared = gated_mlp(mlp.module + ".shared_expert", mlp.norm.width,
                           config.size("shared_expert_intermediate_size"));
  block.shared_gate = mlp.module + ".shared_expert_gate";
  return block;
}

// It is a model of one layer, with full attention.
MtpDescription mtp_of(const Config& text, bool has_experts) {
  const Config one_layer = text.with({{"num_hidden_layers", 1}, {"layer_types", "full_attention"}});
  ModelDescription layer = describe_qwen_hybrid(one_layer, {"mtp", has_experts});
  if (auto* routed = std::get_if<ExpertsDescription>(&layer.blocks.back()))
    routed->in.stored = routed->out.stored = ExpertProjection::Stored::apart;
  return {.prefix = "mtp.",
          .stored_modules = text.size("mtp_num_hidden_layers"),
          .embedding_norm = renamed(layer.final_norm, "mtp.pre_fc_norm_embedding"),
          .hidden_norm = renamed(layer.final_norm, "mtp.pre_fc_norm_hidden"),
          .projection = {2 * layer.width, {{"mtp.fc", layer.width}}},
          .blocks = layer.blocks,
          .final_norm = layer.final_norm};
}

ModelDescription describe(const Config& whole, bool has_experts) {
  const auto [text, root] = text_half(whole, {has_experts ? "qwen3_5_moe_text" : "qwen3_5_text"});
  ModelDescription model = describe_qwen_hybrid(text, {root, has_experts});
  if (text.is_set("mtp_num_hidden_layers") && !text.flag("mtp_use_dedicated_embeddings"))
    model.mtp = mtp_of(text, has_experts);
  return with_qwen_tower(as_wrapped_by_qwen(std::move(model), whole), whole);
}

}  // namespace

ModelDescription describe_qwen_hybrid(const Config& text, const QwenHybrid& hybrid) {
  const auto& [root, has_experts, attention_type] = hybrid;
  const Config config = text.with_defaults(kDefaults);
  if (config.text("hidden_act", "silu") != "silu")
    config.refuse("hidden_act", "ftune supports silu");
  ModelDescription model = describe_decoder(config, {.root = root,
                                                     .default_kv_heads = has_experts ? 2 : 4,
                                                     .qkv_bias = config.flag("attention_bias"),
                                                     .out_bias = config.flag("attention_bias"),
                                                     .head_norms = true,
                                                     .gate = OutputGate::after_each_query,
                                                     .partial_rope = true,
                                                     .norm_offset = 1});
  const auto by_interval = [&](std::int64_t layer) {
    return (layer + 1) % config.size("full_attention_interval") != 0;
  };
  const std::vector<bool> is_linear =
      layers_of_type(config, "linear_attention", by_interval, attention_type);
  for (std::size_t layer = 0; layer < is_linear.size(); ++layer) {
    BlockDescription& first = model.blocks[2 * layer];
    BlockDescription& second = model.blocks[2 * layer + 1];
    if (is_linear[layer]) {
      first = delta_net(config, fmt::format("{}.layers.{}.linear_attn", root, layer),
                        std::get<AttentionDescription>(first).norm);
    }
    if (has_experts) second = experts(config, std::get<MlpDescription>(second));
  }
  if (has_experts) model.balance_weight = balance_weight(config);
  model.outgrows_fp16 = true;
  return model;
}

ModelDescription qwen3_5(const Config& whole) { return describe(whole, /*has_experts=*/false); }
ModelDescription qwen3_5_moe(const Config& whole) { return describe(whole, /*has_experts=*/true); }

}  // namespace ftune::families
