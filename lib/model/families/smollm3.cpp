#include "model/families/decoder.hpp"
#include "model/families/families.hpp"

namespace ftune::families {
namespace {

constexpr std::string_view kDefaults = R"({
  "num_key_value_heads": 4, "rope_theta": 2000000, "sliding_window": null,
  "no_rope_layer_interval": 4, "tie_word_embeddings": true})";

}  // namespace

ModelDescription smollm3(const Config& given) {
  const Config config = given.with_defaults(kDefaults);
  const std::int64_t layers = config.size("num_hidden_layers");
  // Whatever the key's name says, 1 is for a layer with RoPE.
  const std::vector<std::int32_t> listed = config.ids("no_rope_layers");
  if (!listed.empty() && std::ssize(listed) < layers)
    config.refuse("no_rope_layers", "expected one for each layer");
  const auto lacks_rope = [&](std::int64_t layer) {
    return listed.empty() ? (layer + 1) % config.size("no_rope_layer_interval") == 0
                          : listed[layer] == 0;
  };
  Decoder decoder{.qkv_bias = config.flag("attention_bias"),
                  .out_bias = config.flag("attention_bias"),
                  .mlp_bias = config.flag("mlp_bias"),
                  .has_layers_without_rope = true};
  for (const bool slides : layers_of_type(config, "sliding_attention", lacks_rope)) {
    decoder.windows.push_back(slides && config.flag("use_sliding_window") ? sliding_window(config)
                                                                          : std::nullopt);
  }
  ModelDescription model = describe_decoder(config, decoder);
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    if (lacks_rope(layer)) remove_rope(std::get<AttentionDescription>(model.blocks[2 * layer]));
  }
  return model;
}

}  // namespace ftune::families
