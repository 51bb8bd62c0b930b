// SigLIP, which Gemma 3 and SmolVLM see through, and the projector of each.
#include <cmath>

#include <fmt/format.h>

#include "model/families/towers.hpp"

namespace ftune::families {
namespace {

using vision::Chain;

// SmolVLM's differ in three.
constexpr std::string_view kDefaults = R"({
  "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12,
  "image_size": 224, "patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6})";
constexpr std::string_view kSmolVlmDefaults =
    R"({"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32})";

std::int64_t side_of(const Config& config) {
  return config.size("image_size") / config.size("patch_size");
}

Chain siglip(const Config& config, const std::string& root) {
  if (config.text("hidden_act") != "gelu_pytorch_tanh")
    config.refuse("hidden_act", "ftune supports gelu_pytorch_tanh");
  const std::int64_t width = config.size("hidden_size");
  const std::int64_t inner = config.size("intermediate_size");
  const std::int64_t heads = config.size("num_attention_heads");
  const std::int64_t head_size = width / heads;
  const std::int64_t patch = config.size("patch_size");
  const auto norm = [&](const std::string& module) -> vision::StepDescription {
    return {vision::LayerNorm{module, width, config.number("layer_norm_eps")}};
  };

  Chain steps{
      {vision::Product{.module = root + ".embeddings.patch_embedding",
                       .weight = "weight",
                       .shape = {width, 3, patch, patch},
                       .bias = true}},
      {vision::Positions{vision::Positions::Kind::grid, root + ".embeddings.position_embedding",
                         "weight", side_of(config), width}}};
  for (std::int64_t layer = 0; layer < config.size("num_hidden_layers"); ++layer) {
    const std::string name = fmt::format("{}.encoder.layers.{}.", root, layer);
    const auto part = [&](const char* module, std::int64_t outputs) {
      return Projection{name + module, outputs, /*bias=*/true};
    };
    const LinearDescription qkv{width,
                                {part("self_attn.q_proj", width), part("self_attn.k_proj", width),
                                 part("self_attn.v_proj", width)}};
    steps.push_back({vision::Residual{
        Chain{norm(name + "layer_norm1"),
              {qkv},
              {vision::SelfAttention{heads, heads, head_size, 1 / std::sqrt(head_size)}},
              {LinearDescription{width, {part("self_attn.out_proj", width)}}}}}});
    steps.push_back(
        {vision::Residual{Chain{norm(name + "layer_norm2"),
                                {LinearDescription{width, {part("mlp.fc1", inner)}}},
                                {vision::Gelu{}},
                                {LinearDescription{inner, {part("mlp.fc2", width)}}}}}});
  }
  steps.push_back(norm(root + ".post_layernorm"));
  return steps;
}

}  // namespace

ModelDescription with_gemma3_tower(ModelDescription model, const Config& whole) {
  if (!whole.has("vision_config")) return model;
  const Config config = whole.section("vision_config").with_defaults(kDefaults);
  const std::string root = "model.vision_tower";
  const std::string projector = "model.multi_modal_projector";
  const std::int64_t width = config.size("hidden_size");
  const auto tokens_a_side =
      static_cast<std::int64_t>(std::sqrt(whole.size("mm_tokens_per_image", 256)));

  vision::Description tower{.roots = {root, projector},
                            .steps = siglip(config, root),
                            .merge = side_of(config) / tokens_a_side,
                            .renamed = {{"vision_tower.vision_model.", root + "."},
                                        {"multi_modal_projector.", projector + "."},
                                        {root + ".vision_model.", root + ".", /*exported=*/false},
                                        {"vision_tower.", root + ".", /*exported=*/false}}};
  tower.steps.push_back({vision::Merge{/*averages=*/true}});
  tower.steps.push_back({NormDescription{projector + ".mm_soft_emb_norm", width,
                                         config.number("layer_norm_eps"), /*offset=*/1}});
  tower.steps.push_back({vision::Product{.module = projector,
                                         .weight = "mm_input_projection_weight",
                                         .shape = {width, model.width},
                                         .transposed = true}});
  model.tower = std::move(tower);
  // SigLIP's pooling head takes no part.
  model.carried.push_back(root + ".head.");
  for (BlockDescription& block : model.blocks) {
    if (auto* const attention = std::get_if<AttentionDescription>(&block))
      attention->shape.bidirectional_pictures = true;
  }
  return model;
}

ModelDescription with_smolvlm_tower(ModelDescription model, const Config& whole) {
  const Config config =
      whole.section("vision_config").with_defaults(kSmolVlmDefaults).with_defaults(kDefaults);
  const std::string root = "model.vision_model";
  const std::string connector = "model.connector";
  vision::Description tower{.roots = {root, connector},
                            .steps = siglip(config, root),
                            .merge = whole.size("scale_factor", 2)};
  tower.steps.push_back({vision::Merge{}});
  tower.steps.push_back(
      {LinearDescription{config.size("hidden_size") * tower.merge * tower.merge,
                         {{connector + ".modality_projection.proj", model.width}}}});
  model.tower = std::move(tower);
  return model;
}

}  // namespace ftune::families
