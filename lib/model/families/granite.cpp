#include "model/families/decoder.hpp"
#include "model/families/families.hpp"

namespace ftune::families {

ModelDescription granite(const Config& config) {
  ModelDescription model =
      describe_decoder(config, {.qkv_bias = config.flag("attention_bias"),
                                .out_bias = config.flag("attention_bias"),
                                .mlp_bias = config.flag("mlp_bias"),
                                .attention_scale = config.number("attention_multiplier", 1),
                                .branch_scale = config.number("residual_multiplier", 1)});
  model.embedding_scale = config.number("embedding_multiplier", 1);
  model.logit_scale = 1 / config.number("logits_scaling", 1);
  return model;
}

}  // namespace ftune::families
