#include <fmt/format.h>

#include "model/families/decoder.hpp"
#include "model/families/families.hpp"
#include "model/families/moe.hpp"

namespace ftune::families {
namespace {

constexpr std::string_view kDefaults = R"({
  "head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "rms_norm_eps": 1e-5,
  "attention_bias": true, "num_local_experts": 128, "num_experts_per_tok": 4, "rope_theta": 150000,
  "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
                      "original_max_position_embeddings": 4096}})";

ExpertsDescription experts(const Config& config, const MlpDescription& mlp) {
  ExpertsDescription block = gated_experts(mlp.module + ".experts", mlp.norm, mlp.out.inputs);
  block.module = mlp.module;
  block.router = {.module = mlp.module + ".router", .bias = true};
  block.routing =
      top_k_routing(config, config.has("num_experts") ? "num_experts" : "num_local_experts",
                    "num_experts_per_tok");
  block.activation = kernels::Activation::clamped_swiglu;
  fuse_parts(block.in.each, "gate_up_proj");
  block.in.stored = block.out.stored = ExpertProjection::Stored::transposed;
  block.in.bias = block.out.bias = true;
  return block;
}

}  // namespace

ModelDescription gpt_oss(const Config& given) {
  const Config config = given.with_defaults(kDefaults);
  for (const auto& [key, fixed] : {std::pair("swiglu_limit", kernels::kSwigluLimit),
                                   std::pair("swiglu_alpha", kernels::kSwigluAlpha)}) {
    if (static_cast<float>(config.number(key, fixed)) != fixed)
      config.refuse(key, fmt::format("ftune supports {}", fixed));
  }
  if (!config.is_set("rope_parameters") && !config.is_set("rope_scaling"))
    config.refuse("rope_parameters", "expected RoPE's settings");
  const std::vector<bool> slides = layers_of_type(
      config, "sliding_attention", [](std::int64_t layer) { return layer % 2 == 0; });
  ModelDescription model = describe_decoder(config, {.qkv_bias = config.flag("attention_bias"),
                                                     .out_bias = config.flag("attention_bias"),
                                                     .windows = windows_where(slides, config)});
  for (std::size_t layer = 0; layer < slides.size(); ++layer) {
    std::get<AttentionDescription>(model.blocks[2 * layer]).shape.sinks = true;
    BlockDescription& second = model.blocks[2 * layer + 1];
    second = experts(config, std::get<MlpDescription>(second));
  }
  model.balance_weight = balance_weight(config);
  model.outgrows_fp16 = true;
  return model;
}

}  // namespace ftune::families
