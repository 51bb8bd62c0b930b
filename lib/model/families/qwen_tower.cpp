// The tower of Qwen3-VL and Qwen3.5, and the M-RoPE of their decoders.
#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include <fmt/format.h>

#include "model/families/towers.hpp"

namespace ftune::families {
namespace {

using vision::Chain;

constexpr double kEpsilon = 1e-6;
constexpr std::string_view kDefaults = R"({
  "depth": 27, "hidden_size": 1152, "hidden_act": "gelu_pytorch_tanh", "intermediate_size": 4304,
  "num_heads": 16, "patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2,
  "num_position_embeddings": 2304, "deepstack_visual_indexes": [8, 16, 24]})";

vision::StepDescription linear(const std::string& module, std::int64_t inputs,
                               std::int64_t outputs) {
  return {LinearDescription{inputs, {{module, outputs, /*bias=*/true}}}};
}

void add_block(Chain& steps, const Config& config, const std::string& name) {
  const std::int64_t width = config.size("hidden_size");
  const std::int64_t inner = config.size("intermediate_size");
  const std::int64_t heads = config.size("num_heads");
  const std::int64_t head_size = width / heads;
  const vision::SelfAttention attention{
      .heads = heads,
      .kv_heads = heads,
      .head_size = head_size,
      .scale = 1 / std::sqrt(head_size),
      .rope = vision::SelfAttention::Rope::rows_then_columns,
      .theta = config.section("rope_parameters").number("rope_theta", 10000)};
  steps.push_back({vision::Residual{Chain{{vision::LayerNorm{name + ".norm1", width, kEpsilon}},
                                          linear(name + ".attn.qkv", width, 3 * width),
                                          {attention},
                                          linear(name + ".attn.proj", width, width)}}});
  steps.push_back({vision::Residual{Chain{{vision::LayerNorm{name + ".norm2", width, kEpsilon}},
                                          linear(name + ".mlp.linear_fc1", width, inner),
                                          {vision::Gelu{config.text("hidden_act") != "gelu"}},
                                          linear(name + ".mlp.linear_fc2", inner, width)}}});
}

Chain merger(const Config& config, const std::string& name, std::int64_t outputs,
             bool norms_merged) {
  const std::int64_t width = config.size("hidden_size");
  const std::int64_t side = config.size("spatial_merge_size");
  const std::int64_t merged = width * side * side;
  Chain steps{{vision::Merge{}},
              linear(name + ".linear_fc1", merged, merged),
              {vision::Gelu{/*tanh=*/false}},
              linear(name + ".linear_fc2", merged, outputs)};
  const vision::StepDescription norm{
      vision::LayerNorm{name + ".norm", norms_merged ? merged : width, kEpsilon}};
  steps.insert(steps.begin() + (norms_merged ? 1 : 0), norm);
  return steps;
}

// The pairs take time, row and column in turn, until the last two have had their sections.
void add_axes(std::vector<BlockDescription>& blocks, const Config& text, bool is_qwen3_vl) {
  const Config rope =
      text.section(text.is_set("rope_scaling") ? "rope_scaling" : "rope_parameters");
  std::vector<double> sections =
      is_qwen3_vl ? std::vector<double>{24, 20, 20} : std::vector<double>{11, 11, 10};
  if (rope.has("mrope_section")) sections = rope.numbers("mrope_section");
  if (sections.size() != 3) rope.refuse("mrope_section", "expected three sizes");
  for (BlockDescription& block : blocks) {
    auto* const attention = std::get_if<AttentionDescription>(&block);
    if (attention == nullptr) continue;
    attention->rope_axes.clear();
    for (std::int64_t pair = 0; pair < std::ssize(attention->frequencies); ++pair) {
      const std::int64_t axis = pair % 3;
      attention->rope_axes.push_back(static_cast<double>(pair) < 3 * sections[axis] ? axis : 0);
    }
  }
}

// The blocks whose outputs DeepStack takes, in order.
std::vector<std::int32_t> tapped_blocks(const Config& config, const ModelDescription& model) {
  const std::string key = "deepstack_visual_indexes";
  std::vector<std::int32_t> blocks = config.ids(key);
  if (blocks.empty()) return blocks;
  if (blocks.front() < 0 || blocks.back() >= config.size("depth") ||
      std::ranges::adjacent_find(blocks, std::greater_equal()) != blocks.end())
    config.refuse(key, "expected numbers of the tower's blocks, in rising order");
  if (std::ssize(blocks) > std::ssize(model.blocks) / model.blocks_each_layer)
    config.refuse(key, "expected no more than the text model has layers");
  return blocks;
}

void describe(const Config& whole, ModelDescription& model) {
  const bool is_qwen3_vl = whole.text("model_type").starts_with("qwen3_vl");
  const Config config = whole.section("vision_config").with_defaults(kDefaults);
  if (const std::string act = config.text("hidden_act");
      act != "gelu_pytorch_tanh" && act != "gelu")
    config.refuse("hidden_act", "ftune supports gelu_pytorch_tanh and gelu");
  require_multiple(config, "hidden_size", 4 * config.size("num_heads"), "four times num_heads");
  const std::int64_t width = config.size("hidden_size");
  const std::int64_t patch = config.size("patch_size");
  const std::int64_t frames = config.size("temporal_patch_size");
  const auto side = static_cast<std::int64_t>(std::sqrt(config.size("num_position_embeddings")));

  vision::Description& tower = model.tower.value();
  const std::string& root = tower.roots.front();
  tower.patch_width = 3 * frames * patch * patch;
  tower.merge = config.size("spatial_merge_size");
  tower.steps.push_back({vision::Product{.module = root + ".patch_embed.proj",
                                         .weight = "weight",
                                         .shape = {width, 3, frames, patch, patch},
                                         .bias = true}});
  tower.steps.push_back({vision::Positions{vision::Positions::Kind::interpolated,
                                           root + ".pos_embed", "weight", side, width}});
  std::vector<std::int32_t> tapped;
  if (is_qwen3_vl) tapped = tapped_blocks(config, model);
  for (std::int64_t block = 0; block < config.size("depth"); ++block) {
    add_block(tower.steps, config, fmt::format("{}.blocks.{}", root, block));
    if (std::ranges::count(tapped, block) == 0) continue;
    const std::string name = fmt::format("{}.deepstack_merger_list.{}", root, tower.taps.size());
    tower.taps.push_back(
        {std::ssize(tower.steps), merger(config, name, model.width, /*norms_merged=*/true)});
  }
  const Chain last = merger(config, root + ".merger", model.width, /*norms_merged=*/false);
  tower.steps.insert(tower.steps.end(), last.begin(), last.end());

  add_axes(model.blocks, whole.section("text_config"), is_qwen3_vl);
  if (model.mtp) add_axes(model.mtp->blocks, whole.section("text_config"), is_qwen3_vl);
}

}  // namespace

ModelDescription with_qwen_tower(ModelDescription model, const Config& whole) {
  return with_tower(std::move(model), whole, {"model.visual"}, describe);
}

}  // namespace ftune::families
