// SigLIP, which Gemma 3 and SmolVLM see through, and the projector of each.
#include <cmath>
#include <utility>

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
  if (config.size("image_size") < config.size("patch_size"))
    config.refuse("image_size", "expected at least patch_size");
  return config.size("image_size") / config.size("patch_size");
}

void add_siglip(const Config& config, vision::Description& tower) {
  if (config.text("hidden_act") != "gelu_pytorch_tanh")
    config.refuse("hidden_act", "ftune supports gelu_pytorch_tanh");
  require_multiple(config, "hidden_size", config.size("num_attention_heads"),
                   "num_attention_heads");
  const std::string& root = tower.roots.front();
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
  tower.steps = std::move(steps);
  tower.patch_width = 3 * patch * patch;
}

void describe_gemma3(const Config& whole, ModelDescription& model) {
  const Config config = whole.section("vision_config").with_defaults(kDefaults);
  const std::int64_t width = config.size("hidden_size");
  const auto tokens_a_side =
      static_cast<std::int64_t>(std::sqrt(whole.size("mm_tokens_per_image", 256)));
  if (side_of(config) % tokens_a_side != 0)
    whole.refuse("mm_tokens_per_image", "expected a square whose side divides the tower's");

  vision::Description& tower = model.tower.value();
  const std::string& root = tower.roots.front();
  const std::string& projector = tower.roots.back();
  add_siglip(config, tower);
  tower.merge = side_of(config) / tokens_a_side;
  tower.steps.push_back({vision::Merge{/*averages=*/true}});
  tower.steps.push_back({NormDescription{projector + ".mm_soft_emb_norm", width,
                                         config.number("layer_norm_eps"), /*offset=*/1}});
  tower.steps.push_back({vision::Product{.module = projector,
                                         .weight = "mm_input_projection_weight",
                                         .shape = {width, model.width},
                                         .transposed = true}});

  // The releases have the first two spellings.
  model.renamed.insert(model.renamed.end(),
                       {{"vision_tower.vision_model.", root + "."},
                        {"multi_modal_projector.", projector + "."},
                        {root + ".vision_model.", root + ".", /*exported=*/false},
                        {"vision_tower.", root + ".", /*exported=*/false}});
  model.carried.push_back(root + ".head.");  // SigLIP's pooling head takes no part.
  for (BlockDescription& block : model.blocks) {
    if (auto* const attention = std::get_if<AttentionDescription>(&block))
      attention->shape.bidirectional_pictures = true;
  }
}

void describe_smolvlm(const Config& whole, ModelDescription& model) {
  const Config config =
      whole.section("vision_config").with_defaults(kSmolVlmDefaults).with_defaults(kDefaults);
  vision::Description& tower = model.tower.value();
  add_siglip(config, tower);
  tower.merge = whole.size("scale_factor", 2);
  if (side_of(config) % tower.merge != 0)
    whole.refuse("scale_factor", "expected a divisor of the patches on the tower's side");
  tower.steps.push_back({vision::Merge{}});
  tower.steps.push_back(
      {LinearDescription{config.size("hidden_size") * tower.merge * tower.merge,
                         {{tower.roots.back() + ".modality_projection.proj", model.width}}}});
}

}  // namespace

ModelDescription with_gemma3_tower(ModelDescription model, const Config& whole) {
  return with_tower(std::move(model), whole, {"model.vision_tower", "model.multi_modal_projector"},
                    describe_gemma3);
}

ModelDescription with_smolvlm_tower(ModelDescription model, const Config& whole) {
  return with_tower(std::move(model), whole, {"model.vision_model", "model.connector"},
                    describe_smolvlm);
}

}  // namespace ftune::families
