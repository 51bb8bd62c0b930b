#include "model/families/decoder.hpp"
#include "model/families/families.hpp"

namespace ftune::families {

ModelDescription llama(const Config& config) {
  return describe_decoder(config, {.qkv_bias = config.flag("attention_bias"),
                                   .out_bias = config.flag("attention_bias"),
                                   .mlp_bias = config.flag("mlp_bias")});
}

}  // namespace ftune::families
