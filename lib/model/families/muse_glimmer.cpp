#include "model/families/decoder.hpp"
#include "model/families/families.hpp"
#include "model/families/wrapper.hpp"

namespace ftune::families {
namespace {

constexpr std::string_view kDefaults = R"({
  "vocab_size": 202048, "hidden_size": 6656, "intermediate_size": 19968, "num_hidden_layers": 52,
  "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128, "sliding_window": 2048,
  "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "post_norm_eps": 1e-8,
  "qk_scale_factor": 3.87, "output_multiplier": 0.19611613513818404,
  "final_logit_softcapping": 20})";

}  // namespace

ModelDescription muse_glimmer(const Config& whole) {
  const auto [given, root] = text_half(whole, {"muse_glimmer_text"});
  const Config config = given.with_defaults(kDefaults);
  if (config.flag("attention_bias"))
    config.refuse("attention_bias", "ftune has no biases in this family");
  const std::int64_t layers = config.size("num_hidden_layers");
  const auto is_local = [&](std::int64_t layer) { return (layers - 1 - layer) % 4 != 0; };
  // Of these, transformers heeds only which are 0.
  const std::vector<double> thetas = config.numbers("layer_rope_theta");
  if (!thetas.empty() && std::ssize(thetas) < layers)
    config.refuse("layer_rope_theta", "expected one for each layer");

  ModelDescription model = describe_decoder(
      config,
      {.root = root,
       .activation_key = "hidden_activation",
       .head_norms = true,
       .gate = OutputGate::after_values,
       .has_layers_without_rope = true,
       .norm_offset = 1,
       .branch_norms = true,
       .windows = windows_where(layers_of_type(config, "sliding_attention", is_local), config)});
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    auto& attention = std::get<AttentionDescription>(model.blocks[2 * layer]);
    auto& mlp = std::get<MlpDescription>(model.blocks[2 * layer + 1]);
    attention.query_norm = attention.key_norm = weightless(attention.key_norm.value());
    attention.scale *= config.number("qk_scale_factor");
    if (thetas.empty() ? !is_local(layer) : thetas[layer] == 0) remove_rope(attention);
    attention.branch_norm.value().epsilon = mlp.branch_norm.value().epsilon =
        config.number("post_norm_eps");
  }
  model.final_norm.offset = 0;
  model.embedding_norm = weightless(model.final_norm);
  model.logit_scale = config.number("output_multiplier");
  model.logit_cap = config.number("final_logit_softcapping");
  return as_wrapped_beside(std::move(model), whole,
                           {"vision_tower", "vision_adapter", "vision_projection"});
}

}  // namespace ftune::families
