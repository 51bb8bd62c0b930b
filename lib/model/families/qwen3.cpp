// Qwen3, alone or as the text half of Qwen3-VL, whose three positions are equal for text.
#include "model/families/decoder.hpp"
#include "model/families/families.hpp"
#include "model/families/towers.hpp"
#include "model/families/wrapper.hpp"

namespace ftune::families {
namespace {

Decoder decoder_for(const Config& config) {
  return {.default_kv_heads = 32,
          .default_head_size = 128,
          .qkv_bias = config.flag("attention_bias"),
          .out_bias = config.flag("attention_bias"),
          .head_norms = true};
}

}  // namespace

ModelDescription qwen3(const Config& config) {
  Decoder decoder = decoder_for(config);
  decoder.windows = windows_by_layer(config);
  return describe_decoder(config, decoder);
}

ModelDescription qwen3_vl(const Config& whole) {
  const auto [text, root] = text_half(whole, {"qwen3_vl_text"});
  Decoder decoder = decoder_for(text);
  decoder.root = root;
  const Config config = text.with_defaults(R"({"rope_theta": 500000})");
  return with_qwen_tower(as_wrapped_by_qwen(describe_decoder(config, decoder), whole), whole);
}

}  // namespace ftune::families
