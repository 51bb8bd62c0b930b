#include "model/families/decoder.hpp"
#include "model/families/families.hpp"

namespace ftune::families {

ModelDescription qwen2(const Config& config) {
  return describe_decoder(
      config, {.default_kv_heads = 32, .qkv_bias = true, .windows = windows_by_layer(config)});
}

}  // namespace ftune::families
