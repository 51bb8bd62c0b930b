// LFM2 and LFM2.5. Most layers have a gated short convolution in place of attention.
#include <algorithm>

#include <fmt/format.h>

#include "model/families/decoder.hpp"
#include "model/families/families.hpp"

namespace ftune::families {
namespace {

constexpr std::string_view kDefaults = R"({
  "intermediate_size": 12288, "num_key_value_heads": 8, "rope_theta": 1000000, "norm_eps": 1e-5,
  "conv_L_cache": 3, "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1,
  "block_multiple_of": 256, "tie_word_embeddings": true})";

std::int64_t mlp_size(const Config& config) {
  const std::int64_t stated =
      config.size(config.has("block_ff_dim") ? "block_ff_dim" : "intermediate_size");
  if (!config.flag("block_auto_adjust_ff_dim")) return stated;
  const std::int64_t adjusted = 2 * stated / 3;
  if (!config.has("block_ffn_dim_multiplier")) return adjusted;
  const double scaled = config.number("block_ffn_dim_multiplier") * static_cast<double>(adjusted);
  if (scaled < 1 || scaled > 1e9)
    config.refuse("block_ffn_dim_multiplier", "that gives the MLP no usable width");
  return round_up(static_cast<std::int64_t>(scaled), config.size("block_multiple_of"));
}

AttentionDescription attention(const Config& config, const std::string& name,
                               const NormDescription& norm) {
  AttentionDescription block = describe_attention(config, {.head_norms = true}, name, norm);
  block.out.parts.front().module = name + ".out_proj";
  block.query_norm.value().module = name + ".q_layernorm";
  block.key_norm.value().module = name + ".k_layernorm";
  return block;
}

ShortConvolutionDescription convolution(const Config& config, const std::string& name,
                                        const NormDescription& norm) {
  const bool bias = config.flag("conv_bias");
  const std::int64_t taps = config.size("conv_L_cache");
  if (taps < 2) config.refuse("conv_L_cache", "expected 2 or more");
  return {{.module = name,
           .norm = norm,
           .in = {norm.width, {{name + ".in_proj", 3 * norm.width, bias}}},
           .out = {norm.width, {{name + ".out_proj", norm.width, bias}}}},
          taps,
          bias};
}

MlpDescription mlp(const std::string& name, const NormDescription& norm, std::int64_t inner) {
  return {.module = name,
          .norm = norm,
          .in = {norm.width, {{name + ".w1", inner}, {name + ".w3", inner}}},
          .out = {inner, {{name + ".w2", norm.width}}}};
}

}  // namespace

ModelDescription lfm2(const Config& given) {
  const Config config = given.with_defaults(kDefaults);
  const NormDescription last{"model.embedding_norm", config.size("hidden_size"),
                             config.number("norm_eps")};
  ModelDescription model{.vocabulary = config.size("vocab_size"),
                         .width = last.width,
                         .embedding = "model.embed_tokens",
                         .final_norm = last,
                         .head = "lm_head",
                         .tied = config.flag("tie_embedding", config.flag("tie_word_embeddings"))};
  const std::vector<bool> convolves = layers_of_type(config, "conv", [&](std::int64_t layer) {
    return config.has("full_attn_idxs") &&
           std::ranges::count(config.ids("full_attn_idxs"), layer) == 0;
  });
  for (std::size_t layer = 0; layer < convolves.size(); ++layer) {
    const std::string name = fmt::format("model.layers.{}", layer);
    const NormDescription first = renamed(last, name + ".operator_norm");
    model.blocks.push_back(convolves[layer]
                               ? BlockDescription(convolution(config, name + ".conv", first))
                               : attention(config, name + ".self_attn", first));
    model.blocks.emplace_back(
        mlp(name + ".feed_forward", renamed(last, name + ".ffn_norm"), mlp_size(config)));
  }
  return model;
}

}  // namespace ftune::families
