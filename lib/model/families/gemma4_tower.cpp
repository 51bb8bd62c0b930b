// Gemma 4's tower: Gemma's layers with 2D RoPE. In the small models each projection's input and
// output are clamped.
#include <cmath>
#include <utility>

#include <fmt/format.h>

#include "model/families/decoder.hpp"
#include "model/families/towers.hpp"

namespace ftune::families {
namespace {

using vision::Chain;

constexpr std::string_view kDefaults = R"({
  "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12,
  "num_key_value_heads": 12, "head_dim": 64, "hidden_activation": "gelu_pytorch_tanh",
  "rms_norm_eps": 1e-6, "pooling_kernel_size": 3, "patch_size": 16,
  "position_embedding_size": 10240})";

Chain joined(std::initializer_list<Chain> chains) {
  Chain all;
  for (const Chain& chain : chains) all.insert(all.end(), chain.begin(), chain.end());
  return all;
}

Chain only(auto described) {
  Chain chain;
  chain.push_back({std::move(described)});
  return chain;
}

Chain layer_of(const Config& config, const std::string& name) {
  const std::int64_t width = config.size("hidden_size");
  const std::int64_t inner = config.size("intermediate_size");
  const vision::SelfAttention shape{
      .heads = config.size("num_attention_heads"),
      .kv_heads = config.size("num_key_value_heads"),
      .head_size = config.size("head_dim"),
      .rope = vision::SelfAttention::Rope::columns_then_rows,
      .theta = config.section("rope_parameters").number("rope_theta", 100)};
  const auto rms = [&](const char* module, std::int64_t size) {
    return NormDescription{name + module, size, config.number("rms_norm_eps")};
  };
  const auto linear = [&](const char* last, std::int64_t inputs, std::int64_t outputs) -> Chain {
    const std::string module = name + last;
    Chain plain = only(LinearDescription{inputs, {{module + ".linear", outputs}}});
    if (!config.flag("use_clipped_linears")) return plain;
    return joined(
        {only(vision::Clamp{module + ".input"}), plain, only(vision::Clamp{module + ".output"})});
  };
  const auto heads = [&](const char* module, std::int64_t count, const NormDescription& norm) {
    return joined({linear(module, width, count * shape.head_size), only(norm)});
  };

  const vision::Parallel qkv{
      {heads("self_attn.q_proj", shape.heads, rms("self_attn.q_norm", shape.head_size)),
       heads("self_attn.k_proj", shape.kv_heads, rms("self_attn.k_norm", shape.head_size)),
       heads("self_attn.v_proj", shape.kv_heads,
             weightless(rms("self_attn.v_norm", shape.head_size)))}};
  // Without clamps of their own, the two are one product.
  const Chain gate_up = config.flag("use_clipped_linears")
                            ? only(vision::Parallel{{linear("mlp.gate_proj", width, inner),
                                                     linear("mlp.up_proj", width, inner)}})
                            : only(LinearDescription{width,
                                                     {{name + "mlp.gate_proj.linear", inner},
                                                      {name + "mlp.up_proj.linear", inner}}});
  const Chain attention = joined({only(rms("input_layernorm", width)), only(qkv), only(shape),
                                  linear("self_attn.o_proj", shape.heads * shape.head_size, width),
                                  only(rms("post_attention_layernorm", width))});
  const Chain mlp = joined({only(rms("pre_feedforward_layernorm", width)), gate_up,
                            only(vision::GatedGelu{}), linear("mlp.down_proj", inner, width),
                            only(rms("post_feedforward_layernorm", width))});
  return joined({only(vision::Residual{attention}), only(vision::Residual{mlp})});
}

void describe(const Config& whole, ModelDescription& model) {
  const Config config = whole.section("vision_config").with_defaults(kDefaults);
  if (config.text("hidden_activation") != "gelu_pytorch_tanh")
    config.refuse("hidden_activation", "ftune supports gelu_pytorch_tanh");
  require_multiple(config, "head_dim", 4, "for RoPE on two axes");
  require_multiple(config, "num_attention_heads", config.size("num_key_value_heads"),
                   "num_key_value_heads");
  const std::int64_t width = config.size("hidden_size");

  vision::Description& tower = model.tower.value();
  const std::string& root = tower.roots.front();
  const std::string& projector = tower.roots.back();
  tower.patch_width = 3 * config.size("patch_size") * config.size("patch_size");
  tower.merge = config.size("pooling_kernel_size");
  tower.centres_pixels = true;
  Chain& steps = tower.steps;
  steps.push_back(
      {LinearDescription{tower.patch_width, {{root + ".patch_embedder.input_proj", width}}}});
  steps.push_back({vision::Positions{vision::Positions::Kind::by_axis, root + ".patch_embedder",
                                     "position_embedding_table",
                                     config.size("position_embedding_size"), width}});
  for (std::int64_t layer = 0; layer < config.size("num_hidden_layers"); ++layer) {
    const Chain both = layer_of(config, fmt::format("{}.encoder.layers.{}.", root, layer));
    steps.insert(steps.end(), both.begin(), both.end());
  }
  steps.push_back({vision::Merge{/*averages=*/true}});
  // The means are multiplied by √width, which may overflow fp16. A norm sees that only in its ε.
  double epsilon = config.number("rms_norm_eps");
  if (config.flag("standardize")) {
    steps.push_back(
        {vision::Standardize{root + ".std_bias", root + ".std_scale", width, std::sqrt(width)}});
  } else {
    epsilon /= static_cast<double>(width);
  }
  steps.push_back({weightless({projector + ".embedding_pre_projection_norm", width, epsilon})});
  steps.push_back({LinearDescription{width, {{projector + ".embedding_projection", model.width}}}});

  const Config text = whole.section("text_config");
  if (model.per_layer_embedding) model.per_layer_embedding->picture_id = text.count("pad_token_id");
  if (!text.has("use_bidirectional_attention")) return;
  for (BlockDescription& block : model.blocks) {
    if (auto* const attention = std::get_if<AttentionDescription>(&block))
      attention->shape.bidirectional_pictures = attention->shape.window.has_value();
  }
}

}  // namespace

ModelDescription with_gemma4_tower(ModelDescription model, const Config& whole) {
  return with_tower(std::move(model), whole, {"model.vision_tower", "model.embed_vision"},
                    describe);
}

}  // namespace ftune::families
