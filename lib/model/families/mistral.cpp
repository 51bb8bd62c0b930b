#include "model/families/decoder.hpp"
#include "model/families/families.hpp"

namespace ftune::families {

ModelDescription mistral(const Config& config) {
  return describe_decoder(
      config, {.default_kv_heads = 8,
               .windows = Windows(config.size("num_hidden_layers"), sliding_window(config))});
}

}  // namespace ftune::families
