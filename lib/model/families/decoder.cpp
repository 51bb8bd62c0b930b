#include "model/families/decoder.hpp"

#include <cmath>
#include <string>

#include <fmt/format.h>

#include "model/families/rope.hpp"

namespace ftune::families {
namespace {

kernels::Activation activation(const Config& config) {
  const std::string name = config.text("hidden_act", "silu");
  if (name == "silu" || name == "swish") return kernels::Activation::silu;
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return kernels::Activation::gelu_tanh;
  config.refuse("hidden_act", "ftune supports silu and gelu_pytorch_tanh");
}

NormDescription norm(const Config& config, std::string module, std::int64_t width) {
  return {std::move(module), width, config.number("rms_norm_eps", 1e-6)};
}

AttentionDescription attention(const Config& config, const Decoder& decoder,
                               const std::string& layer) {
  const std::int64_t width = config.size("hidden_size");
  const std::int64_t heads = config.size("num_attention_heads");
  const std::int64_t kv_heads =
      config.is_null("num_key_value_heads")
          ? heads
          : config.size("num_key_value_heads", decoder.default_kv_heads.value_or(heads));
  const std::int64_t size =
      config.size("head_dim", decoder.default_head_size.value_or(width / heads));
  if (heads % kv_heads != 0) {
    config.refuse("num_key_value_heads", fmt::format("expected a divisor of the {} heads", heads));
  }
  if (size == 0 || size % 2 != 0) config.refuse("head_dim", "rotary positions need an even size");

  const std::string name = layer + ".self_attn";
  AttentionDescription block{
      .module = name,
      .norm = norm(config, layer + ".input_layernorm", width),
      .in = {width,
             {{name + ".q_proj", heads * size, decoder.qkv_bias},
              {name + ".k_proj", kv_heads * size, decoder.qkv_bias},
              {name + ".v_proj", kv_heads * size, decoder.qkv_bias}}},
      .out = {heads * size, {{name + ".o_proj", width, decoder.out_bias}}, decoder.branch_scale},
      .frequencies = rope_frequencies(config, size),
      .scale = decoder.attention_scale.value_or(1 / std::sqrt(size))};
  if (decoder.head_norms) {
    block.query_norm = norm(config, name + ".q_norm", size);
    block.key_norm = norm(config, name + ".k_norm", size);
  }
  return block;
}

MlpDescription mlp(const Config& config, const Decoder& decoder, const std::string& layer) {
  const std::int64_t width = config.size("hidden_size");
  const std::int64_t inner = config.size("intermediate_size");
  const std::string name = layer + ".mlp";
  return {.module = name,
          .norm = norm(config, layer + ".post_attention_layernorm", width),
          .in = {width,
                 {{name + ".gate_proj", inner, decoder.mlp_bias},
                  {name + ".up_proj", inner, decoder.mlp_bias}}},
          .out = {inner, {{name + ".down_proj", width, decoder.mlp_bias}}, decoder.branch_scale},
          .activation = activation(config)};
}

}  // namespace

ModelDescription describe_decoder(const Config& config, const Decoder& decoder) {
  if (config.is_set("attention_dropout")) {
    config.refuse("attention_dropout", "ftune has no attention dropout. Set it to 0 there");
  }
  const std::int64_t width = config.size("hidden_size");
  ModelDescription model{.vocabulary = config.size("vocab_size"),
                         .width = width,
                         .embedding = "model.embed_tokens",
                         .final_norm = norm(config, "model.norm", width),
                         .head = "lm_head",
                         .tied = config.flag("tie_word_embeddings")};
  for (std::int64_t i = 0; i < config.size("num_hidden_layers"); ++i) {
    const std::string layer = fmt::format("model.layers.{}", i);
    AttentionDescription block = attention(config, decoder, layer);
    if (!decoder.windows.empty()) block.window = decoder.windows[i];
    model.blocks.emplace_back(std::move(block));
    model.blocks.emplace_back(mlp(config, decoder, layer));
  }
  return model;
}

std::optional<std::int64_t> sliding_window(const Config& config) {
  if (config.is_null("sliding_window")) return std::nullopt;
  return config.size("sliding_window", 4096);
}

Windows windows_by_layer(const Config& config) {
  Windows windows(config.size("num_hidden_layers"));
  const std::vector<std::string> types = config.texts("layer_types");
  if (!types.empty() && types.size() != windows.size()) {
    config.refuse("layer_types", fmt::format("expected one for each of {} layers", windows.size()));
  }
  for (std::size_t i = 0; i < windows.size(); ++i) {
    if (!types.empty() && types[i] != "full_attention" && types[i] != "sliding_attention") {
      config.refuse("layer_types", fmt::format("this family has no {} layers", types[i]));
    }
    const bool slides = types.empty()
                            ? static_cast<double>(i) >= config.number("max_window_layers", 28)
                            : types[i] == "sliding_attention";
    if (slides && config.flag("use_sliding_window")) windows[i] = sliding_window(config);
  }
  return windows;
}

}  // namespace ftune::families
