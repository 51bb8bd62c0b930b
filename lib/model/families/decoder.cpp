#include "model/families/decoder.hpp"

#include <cmath>
#include <string>
#include <utility>

#include <fmt/format.h>

namespace ftune::families {
namespace {

kernels::Activation activation(const Config& config, const std::string& key) {
  const std::string name = config.text(key, "silu");
  if (name == "silu" || name == "swish") return kernels::Activation::silu;
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return kernels::Activation::gelu_tanh;
  config.refuse(key, "ftune supports silu and gelu_pytorch_tanh");
}

MlpDescription mlp(const Config& config, const Decoder& decoder, const std::string& name,
                   const NormDescription& norm) {
  auto [in, out] = gated_mlp(name, norm.width, config.size(decoder.mlp_size_key), decoder.mlp_bias);
  out.scale = decoder.branch_scale;
  return {name, norm, in, out, activation(config, decoder.activation_key)};
}

}  // namespace

LinearPair gated_mlp(const std::string& module, std::int64_t width, std::int64_t inner, bool bias) {
  return {{width, {{module + ".gate_proj", inner, bias}, {module + ".up_proj", inner, bias}}},
          {inner, {{module + ".down_proj", width, bias}}}};
}

AttentionDescription describe_attention(const Config& config, const Decoder& decoder,
                                        const std::string& module, const NormDescription& norm,
                                        std::int64_t layer) {
  if (config.is_set("attention_dropout")) {
    config.refuse("attention_dropout", "ftune has no attention dropout. Set it to 0 there");
  }
  const std::int64_t width = norm.width;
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

  const Rope rope = decoder.ropes.empty() ? shared_rope(config) : decoder.ropes[layer];
  const std::int64_t rotated = rotated_size(config, rope, size, decoder.partial_rope);
  auto [frequencies, amplitude] = rope_table_of(config, rope, rotated);
  // That of whole heads goes into the scale, where it is rounded less.
  const double of_heads = rotated == size && !decoder.has_layers_without_rope ? amplitude : 1;
  AttentionDescription block{
      .shape = {heads, kv_heads, size,
                decoder.windows.empty() ? std::nullopt : decoder.windows[layer], decoder.gate},
      .module = module,
      .norm = norm,
      .in = {width,
             {{module + ".q_proj",
               (decoder.gate == OutputGate::after_each_query ? 2 : 1) * heads * size,
               decoder.qkv_bias},
              {module + ".k_proj", kv_heads * size, decoder.qkv_bias},
              {module + ".v_proj", kv_heads * size, decoder.qkv_bias}}},
      .out = {heads * size, {{module + ".o_proj", width, decoder.out_bias}}, decoder.branch_scale},
      .frequencies = std::move(frequencies),
      .rope_amplitude = amplitude / of_heads,
      .scale = decoder.attention_scale.value_or(1 / std::sqrt(size)) * of_heads * of_heads,
      .query_scaling = decoder.query_scaling};
  if (decoder.gate == OutputGate::after_values)
    block.in.parts.push_back({module + ".gate_proj", heads * size});
  if (decoder.head_norms) {
    block.query_norm = {module + ".q_norm", size, norm.epsilon, norm.offset};
    block.key_norm = {module + ".k_norm", size, norm.epsilon, norm.offset};
  }
  return block;
}

ModelDescription describe_decoder(const Config& config, const Decoder& decoder) {
  const std::int64_t width = config.size("hidden_size");
  const auto norm = [&](const std::string& module) {
    return NormDescription{module, width, config.number("rms_norm_eps", 1e-6), decoder.norm_offset};
  };
  ModelDescription model{.vocabulary = config.size("vocab_size"),
                         .width = width,
                         .embedding = decoder.root + ".embed_tokens",
                         .final_norm = norm(decoder.root + ".norm"),
                         .head = "lm_head",
                         .tied = config.flag("tie_word_embeddings")};
  for (std::int64_t i = 0; i < config.size("num_hidden_layers"); ++i) {
    const std::string layer = fmt::format("{}.layers.{}", decoder.root, i);
    const Config& own = decoder.layer_configs.empty() ? config : decoder.layer_configs[i];
    AttentionDescription first =
        describe_attention(own, decoder, layer + ".self_attn", norm(layer + ".input_layernorm"), i);
    MlpDescription second =
        mlp(own, decoder, layer + decoder.mlp, norm(layer + ".post_attention_layernorm"));
    if (decoder.branch_norms) {
      first.branch_norm = std::exchange(second.norm, norm(layer + ".pre_feedforward_layernorm"));
      second.branch_norm = norm(layer + ".post_feedforward_layernorm");
    }
    model.blocks.emplace_back(std::move(first));
    model.blocks.emplace_back(std::move(second));
  }
  return model;
}

NormDescription renamed(NormDescription norm, const std::string& module) {
  norm.module = module;
  return norm;
}

NormDescription weightless(NormDescription norm) {
  norm.kind = NormDescription::Kind::weightless;
  return norm;
}

void remove_rope(AttentionDescription& attention) {
  attention.frequencies.assign(attention.frequencies.size(), 0);
  attention.rope_amplitude = 1;
}

void fuse_parts(LinearDescription& linear, const std::string& module) {
  Projection whole{module, 0, linear.parts.front().bias};
  for (const Projection& part : linear.parts) whole.outputs += part.outputs;
  linear.parts = {whole};
}

std::vector<bool> layers_of_type(const Config& config, std::string_view type,
                                 const std::function<bool(std::int64_t)>& otherwise,
                                 std::string_view also_full) {
  const std::int64_t layers = config.size("num_hidden_layers");
  const std::vector<std::string> types = config.texts("layer_types");
  if (!types.empty() && std::ssize(types) != layers) {
    config.refuse("layer_types", fmt::format("expected one for each of {} layers", layers));
  }
  std::vector<bool> has_type;
  for (std::int64_t i = 0; i < layers; ++i) {
    if (!types.empty() && types[i] != "full_attention" && types[i] != also_full &&
        types[i] != type) {
      config.refuse("layer_types", fmt::format("this family has no {} layers", types[i]));
    }
    has_type.push_back(types.empty() ? otherwise(i) : types[i] == type);
  }
  return has_type;
}

Windows windows_where(const std::vector<bool>& slides, const Config& config) {
  Windows windows;
  for (const bool own : slides) windows.push_back(own ? sliding_window(config) : std::nullopt);
  return windows;
}

std::optional<std::int64_t> sliding_window(const Config& config) {
  if (config.is_null("sliding_window")) return std::nullopt;
  return config.size("sliding_window", 4096);
}

Windows windows_by_layer(const Config& config) {
  const auto is_late = [&](std::int64_t layer) {
    return static_cast<double>(layer) >= config.number("max_window_layers", 28);
  };
  Windows windows;
  for (const bool slides : layers_of_type(config, "sliding_attention", is_late))
    windows.push_back(slides && config.flag("use_sliding_window") ? sliding_window(config)
                                                                  : std::nullopt);
  return windows;
}

}  // namespace ftune::families
