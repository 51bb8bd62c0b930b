// Gemma 4. The small sizes have per-layer embeddings and KV sharing, and 26B has experts.
#include <charconv>
#include <cmath>
#include <map>
#include <span>
#include <utility>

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
  "vocab_size": 262144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
  "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
  "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131072,
  "tie_word_embeddings": true, "sliding_window": 512,
  "vocab_size_per_layer_input": 262144, "hidden_size_per_layer_input": 256,
  "rope_parameters": {
    "sliding_attention": {},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}})";

// The sizes of global layers are in `per_layer_config`, or else in keys of their own.
std::vector<Config> layer_configs(const Config& config, const std::vector<bool>& is_local) {
  std::vector<Config> configs(is_local.size(), config);
  if (config.json().contains("per_layer_config")) {
    const Config listed = config.section("per_layer_config");
    for (const std::string& key : listed.keys()) {
      std::size_t layer = configs.size();
      std::from_chars(key.data(), key.data() + key.size(), layer);
      if (layer >= configs.size()) listed.refuse(key, "expected the number of a layer as the key");
      configs[layer] = config.with(listed.section(key).json());
    }
    return configs;
  }
  Json global{{"head_dim", config.size("global_head_dim")}};
  if (config.flag("attention_k_eq_v") && config.has("num_global_key_value_heads"))
    global["num_key_value_heads"] = config.size("num_global_key_value_heads");
  for (std::size_t layer = 0; layer < configs.size(); ++layer) {
    if (!is_local[layer]) configs[layer] = config.with(global);
  }
  return configs;
}

std::int64_t first_sharing_layer(const Config& config) {
  const std::int64_t own = config.size("num_hidden_layers") - config.count("num_kv_shared_layers");
  if (own < 1) config.refuse("num_kv_shared_layers", "expected fewer than there are layers");
  return own;
}

Decoder decoder_of(const Config& config, const std::string& root,
                   const std::vector<bool>& is_local) {
  Decoder decoder{.root = root,
                  .activation_key = "hidden_activation",
                  .qkv_bias = config.flag("attention_bias"),
                  .out_bias = config.flag("attention_bias"),
                  .head_norms = true,
                  .branch_norms = true,
                  .attention_scale = 1,
                  .windows = windows_where(is_local, config),
                  .layer_configs = layer_configs(config, is_local)};
  const Config ropes = config.section("rope_parameters");
  for (const bool local : is_local) {
    const std::string kind = local ? "sliding_attention" : "full_attention";
    if (!ropes.has(kind)) ropes.refuse(kind, "expected the RoPE of those layers");
    decoder.ropes.push_back({ropes.section(kind), local ? 1e4 : 1e6});
  }
  if (config.flag("use_double_wide_mlp")) {
    for (Config& layer : std::span(decoder.layer_configs).subspan(first_sharing_layer(config)))
      layer = layer.with({{"intermediate_size", 2 * config.size("intermediate_size")}});
  }
  return decoder;
}

// A late layer takes the keys and values of the last early one of its kind. Files may still hold
// its own weights for them.
void shape_attention(ModelDescription& model, const Config& config,
                     const std::vector<bool>& is_local) {
  std::map<bool, AttentionDescription*> last_of_kind;
  for (std::int64_t layer = 0; layer < std::ssize(is_local); ++layer) {
    auto& attention = std::get<AttentionDescription>(model.blocks[2 * layer]);
    AttentionDescription*& source = last_of_kind[is_local[layer]];
    if (layer < first_sharing_layer(config)) {
      // Attention has no other scale than this norm's.
      attention.key_norm.value().neutral = 1 / std::sqrt(attention.shape.head_size);
      attention.value_norm = weightless(attention.key_norm.value());
      attention.shape.values_are_keys = !is_local[layer] && config.flag("attention_k_eq_v");
      if (attention.shape.values_are_keys) attention.in.parts.pop_back();
      source = &attention;
      continue;
    }
    if (source == nullptr || source->shape.kv_heads != attention.shape.kv_heads ||
        source->shape.head_size != attention.shape.head_size)
      config.refuse("num_kv_shared_layers",
                    fmt::format("layer {} has no earlier one like it", layer));
    source->is_kv_source = true;
    attention.kv_source = source->module;
    attention.in.parts.resize(1);
    attention.key_norm.reset();
    for (const char* unused : {".k_proj.", ".v_proj.", ".k_norm."})
      model.carried.push_back(attention.module + unused);
  }
}

ExpertsDescription experts_beside(MlpDescription mlp, const Config& config,
                                  const std::string& layer) {
  const auto norm = [&](const char* name) { return renamed(mlp.norm, layer + name); };
  const NormDescription sum_norm = mlp.branch_norm.value();
  mlp.branch_norm = norm(".post_feedforward_layernorm_1");
  ExpertsDescription block = gated_experts(layer + ".experts", norm(".pre_feedforward_layernorm_2"),
                                           config.size("moe_intermediate_size"));
  block.router = {.module = layer + ".router.proj",
                  .logit_scale = 1 / std::sqrt(mlp.norm.width),
                  .own_norm = layer + ".router.scale",
                  .expert_scales = layer + ".router.per_expert_scale"};
  block.routing = top_k_routing(config, "num_experts", "top_k_experts");
  block.in.stored = block.out.stored = ExpertProjection::Stored::stacked;
  block.activation = mlp.activation;
  block.beside = {mlp, norm(".post_feedforward_layernorm_2"), sum_norm};
  return block;
}

PerLayerEmbeddingDescription per_layer_embedding(const ModelDescription& model,
                                                 const Config& config, const std::string& root) {
  if (config.size("vocab_size_per_layer_input") != model.vocabulary)
    config.refuse("vocab_size_per_layer_input", "expected the same as vocab_size");
  const std::int64_t each = config.size("hidden_size_per_layer_input");
  return {.table = root + ".embed_tokens_per_layer",
          .projection = {model.width,
                         {{root + ".per_layer_model_projection",
                           each * config.size("num_hidden_layers")}},
                         1 / std::sqrt(model.width)},
          .norm = {root + ".per_layer_projection_norm", each, model.final_norm.epsilon}};
}

PerLayerInputDescription per_layer_input(const PerLayerEmbeddingDescription& embedding,
                                         const MlpDescription& mlp, const std::string& name,
                                         std::int64_t layer) {
  const std::int64_t each = embedding.norm.width;
  return {.module = name + ".per_layer_projection",
          .source = embedding.table,
          .layer = layer,
          .in = {mlp.norm.width, {{name + ".per_layer_input_gate", each}}},
          .out = {each, {{name + ".per_layer_projection", mlp.norm.width}}},
          .activation = mlp.activation,
          .branch_norm = renamed(mlp.norm, name + ".post_per_layer_input_norm")};
}

ModelDescription describe(const Config& whole, const TextHalf& text) {
  const Config config = text.config.with_defaults(kDefaults);
  if (config.text("use_bidirectional_attention", "vision") != "vision")
    config.refuse("use_bidirectional_attention", "ftune trains causal models only");
  std::vector<bool> is_local = layers_of_type(
      config, "sliding_attention", [](std::int64_t layer) { return (layer + 1) % 6 != 0; });
  is_local.back() = false;

  ModelDescription model = describe_decoder(config, decoder_of(config, text.root, is_local));
  shape_attention(model, config, is_local);
  if (config.count("hidden_size_per_layer_input") > 0) {
    model.per_layer_embedding = per_layer_embedding(model, config, text.root);
    model.blocks_each_layer = 3;
  }
  const std::vector<BlockDescription> pairs = std::exchange(model.blocks, {});
  for (std::int64_t layer = 0; layer < std::ssize(is_local); ++layer) {
    const std::string name = fmt::format("{}.layers.{}", text.root, layer);
    const auto& mlp = std::get<MlpDescription>(pairs[2 * layer + 1]);
    model.blocks.push_back(pairs[2 * layer]);
    model.blocks.push_back(config.flag("enable_moe_block")
                               ? BlockDescription(experts_beside(mlp, config, name))
                               : mlp);
    if (const auto& embedding = model.per_layer_embedding)
      model.blocks.emplace_back(per_layer_input(*embedding, mlp, name, layer));
    model.layer_scalars.push_back(name + ".layer_scalar");
  }
  model.embedding_scale = std::sqrt(model.width);
  model.rounds_embedding_scale = true;
  model.logit_cap = config.number("final_logit_softcapping", 0);
  model.outgrows_fp16 = true;
  return as_wrapped_beside(
      std::move(model), whole,
      {"vision_tower", "audio_tower", "vision_embedder", "embed_vision", "embed_audio"});
}

}  // namespace

ModelDescription gemma4(const Config& whole) {
  return with_gemma4_tower(describe(whole, text_half(whole, {"gemma4_text"})), whole);
}

ModelDescription gemma4_unified(const Config& whole) {
  TextHalf text = text_half(whole, {"gemma4_unified_text"});
  text.config = text.config.with_defaults(R"({"sliding_window": 1024})")
                    .with({{"hidden_size_per_layer_input", 0}, {"enable_moe_block", false}});
  return describe(whole, text);
}

}  // namespace ftune::families
