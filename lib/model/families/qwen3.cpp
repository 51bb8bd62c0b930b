#include "model/families/decoder.hpp"
#include "model/families/families.hpp"

namespace ftune::families {

ModelDescription qwen3(const Config& config) {
  return describe_decoder(config, {.default_kv_heads = 32,
                                   .default_head_size = 128,
                                   .qkv_bias = config.flag("attention_bias"),
                                   .out_bias = config.flag("attention_bias"),
                                   .head_norms = true,
                                   .windows = windows_by_layer(config)});
}

}  // namespace ftune::families
