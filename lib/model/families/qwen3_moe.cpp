#include <algorithm>

#include "model/families/decoder.hpp"
#include "model/families/families.hpp"
#include "model/families/moe.hpp"

namespace ftune::families {
namespace {

// Here PEFT takes any target that ends in gate_proj, up_proj or down_proj for the experts.
void forbid_adapters(MlpDescription& mlp) {
  for (LinearDescription* linear : {&mlp.in, &mlp.out}) {
    for (Projection& part : linear->parts) part.adaptable = false;
  }
}

}  // namespace

ModelDescription qwen3_moe(const Config& config) {
  const std::int64_t layers = config.size("num_hidden_layers");
  ModelDescription model = describe_decoder(
      config, {.default_kv_heads = 4,
               .qkv_bias = config.flag("attention_bias"),
               .out_bias = config.flag("attention_bias"),
               .head_norms = true,
               .windows = Windows(layers, config.flag("use_sliding_window") ? sliding_window(config)
                                                                            : std::nullopt)});
  const std::vector<std::int32_t> dense = config.ids("mlp_only_layers");
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    BlockDescription& block = model.blocks[2 * layer + 1];
    if (std::ranges::count(dense, layer) > 0 ||
        (layer + 1) % config.size("decoder_sparse_step", 1) != 0) {
      forbid_adapters(std::get<MlpDescription>(block));
      continue;
    }
    block = experts_in_place_of(std::get<MlpDescription>(block), config);
    model.balance_weight = balance_weight(config);
  }
  return model;
}

}  // namespace ftune::families
