// Qwen3 with experts, alone or as the text half of Qwen3-VL.
#include <algorithm>

#include "model/families/decoder.hpp"
#include "model/families/families.hpp"
#include "model/families/moe.hpp"
#include "model/families/towers.hpp"
#include "model/families/wrapper.hpp"

namespace ftune::families {
namespace {

constexpr std::string_view kVisionDefaults = R"({
  "num_key_value_heads": 16, "rope_theta": 500000, "num_experts": 60, "num_experts_per_tok": 4,
  "moe_intermediate_size": 1408})";

// Here PEFT takes any target that ends in gate_proj, up_proj or down_proj for the experts.
void forbid_adapters(MlpDescription& mlp) {
  for (LinearDescription* linear : {&mlp.in, &mlp.out}) {
    for (Projection& part : linear->parts) part.adaptable = false;
  }
}

ModelDescription describe(const Config& config, Decoder decoder) {
  decoder.default_kv_heads = 4;
  decoder.qkv_bias = decoder.out_bias = config.flag("attention_bias");
  decoder.head_norms = true;
  ModelDescription model = describe_decoder(config, decoder);
  const std::vector<std::int32_t> dense = config.ids("mlp_only_layers");
  for (std::int64_t layer = 0; layer < config.size("num_hidden_layers"); ++layer) {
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

}  // namespace

ModelDescription qwen3_moe(const Config& config) {
  const auto window = config.flag("use_sliding_window") ? sliding_window(config) : std::nullopt;
  return describe(config, {.windows = Windows(config.size("num_hidden_layers"), window)});
}

ModelDescription qwen3_vl_moe(const Config& whole) {
  const auto [text, root] = text_half(whole, {"qwen3_vl_moe_text"});
  ModelDescription model = describe(text.with_defaults(kVisionDefaults), {.root = root});
  for (BlockDescription& block : model.blocks) {
    if (auto* experts = std::get_if<ExpertsDescription>(&block)) {
      experts->routing.normalizes = true;
      fuse_parts(experts->in.each, "gate_up_proj");
      experts->in.stored = experts->out.stored = ExpertProjection::Stored::told_by_shape;
    }
  }
  return with_qwen_tower(as_wrapped_by_qwen(std::move(model), whole), whole);
}

}  // namespace ftune::families
