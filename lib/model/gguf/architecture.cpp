#include "model/gguf/architecture.hpp"

#include <map>
#include <ranges>
#include <string>

#include "support/error.hpp"

namespace ftune::gguf {
namespace {

using kernels::Activation;
using Windows = Architecture::Windows;
using Scale = Architecture::Scale;
using LocalRope = Architecture::LocalRope;
using Unrotated = Architecture::Unrotated;

constexpr Architecture kLlama{
    .name = "llama", .biases = true, .rotates_neighbours = true, .rope_factors = true};
constexpr Architecture kMistral3{
    .name = "mistral3", .biases = true, .rotates_neighbours = true, .rope_factors = true};
constexpr Architecture kSmolLm3{
    .name = "smollm3", .rotates_neighbours = true, .unrotated = Unrotated::every_fourth};
constexpr Architecture kQwen2{.name = "qwen2", .biases = true, .heads_fill_width = true};
constexpr Architecture kQwen3{.name = "qwen3", .name_with_experts = "qwen3moe"};
constexpr Architecture kQwen35{
    .name = "qwen35", .name_with_experts = "qwen35moe", .mlp_norm = "post_attention_norm"};
constexpr Architecture kPhi3{.name = "phi3", .heads_fill_width = true};
constexpr Architecture kLfm2{
    .name = "lfm2", .heads_fill_width = true, .final_norm = "token_embd_norm"};
constexpr Architecture kOlmo{.name = "olmo2",
                             .heads_fill_width = true,
                             .unties = true,
                             .windows = Windows::periodic,
                             .local_rope = LocalRope::unscaled};
constexpr Architecture kGranite{.name = "granite",
                                .name_with_experts = "granitemoe",
                                .biases = true,
                                .scale = Scale::stated,
                                .rotates_neighbours = true,
                                .rope_factors = true,
                                .unrotated = Unrotated::all_or_none};
constexpr Architecture kGemma3{.name = "gemma3",
                               .activation = Activation::gelu_tanh,
                               .windows = Windows::periodic,
                               .scale = Scale::by_width_at_62_layers,
                               .local_rope = LocalRope::own};
constexpr Architecture kGemma4{.name = "gemma4",
                               .activation = Activation::gelu_tanh,
                               .windows = Windows::listed,
                               .scale = Scale::one,
                               .rope_factors = true,
                               .local_rope = LocalRope::own};
constexpr Architecture kGptOss{.name = "gpt-oss",
                               .activation = Activation::clamped_swiglu,
                               .biases = true,
                               .unties = true,
                               .windows = Windows::periodic,
                               .mlp_norm = "post_attention_norm"};
constexpr Architecture kNemotronH{.name = "nemotron_h",
                                  .name_with_experts = "nemotron_h_moe",
                                  .activation = Activation::relu_squared,
                                  .biases = true,
                                  .unrotated = Unrotated::all,
                                  .mlp_norm = "attn_norm"};
constexpr Architecture kMuseGlimmer{.name = "muse-glimmer",
                                    .unties = true,
                                    .windows = Windows::listed,
                                    .rotates_neighbours = true,
                                    .unrotated = Unrotated::global};

// A model that also sees images becomes its text half.
Architecture of_family(std::string_view model_type, const ModelDescription& model) {
  static const std::map<std::string_view, Architecture> known{{"gemma3", kGemma3},
                                                              {"gemma4", kGemma4},
                                                              {"gemma4_unified", kGemma4},
                                                              {"gpt_oss", kGptOss},
                                                              {"granite", kGranite},
                                                              {"granitemoehybrid", kGranite},
                                                              {"idefics3", kLlama},
                                                              {"lfm2", kLfm2},
                                                              {"llama", kLlama},
                                                              {"ministral3", kLlama},
                                                              {"mistral", kLlama},
                                                              {"mistral3", kLlama},
                                                              {"muse_glimmer", kMuseGlimmer},
                                                              {"nemotron_h", kNemotronH},
                                                              {"olmo3", kOlmo},
                                                              {"phi3", kPhi3},
                                                              {"qwen2", kQwen2},
                                                              {"qwen3", kQwen3},
                                                              {"qwen3_5", kQwen35},
                                                              {"qwen3_5_moe", kQwen35},
                                                              {"qwen3_moe", kQwen3},
                                                              {"qwen3_vl", kQwen3},
                                                              {"qwen3_vl_moe", kQwen3},
                                                              {"smollm3", kSmolLm3},
                                                              {"smolvlm", kLlama}};
  const auto found = known.find(model_type.substr(0, model_type.rfind("_text")));
  if (found == known.end()) {
    throw InputError(
        "--to: llama.cpp doesn't run the family {}, so it has no GGUF form. Export it to a folder, "
        "with --merge",
        model_type);
  }
  Architecture architecture = found->second;
  if (const auto* attention = first_of<AttentionDescription>(model);
      attention != nullptr && attention->query_scaling)
    architecture = kMistral3;
  if (model_type == "granitemoehybrid" && model.has_mamba()) {
    architecture.name = "granitehybrid";
  } else if (first_of<ExpertsDescription>(model) != nullptr &&
             !architecture.name_with_experts.empty()) {
    architecture.name = architecture.name_with_experts;
  }
  return architecture;
}

bool has_biases(const auto& pair) {
  return pair.in.parts.front().bias || pair.out.parts.front().bias;
}

// Goes through a model's blocks for what the architecture lacks.
struct Check {
  const Architecture& architecture;
  const ModelDescription& model;

  void refuse_if(bool has, std::string_view feature) const {
    if (has) architecture.refuse(feature);
  }

  bool should_rotate(const AttentionDescription& block, std::int64_t layer) const {
    switch (architecture.unrotated) {
      case Unrotated::none: return true;
      case Unrotated::every_fourth: return (layer + 1) % 4 != 0;
      case Unrotated::global: return block.shape.window.has_value();
      case Unrotated::all_or_none: return rotates(*first_of<AttentionDescription>(model));
      case Unrotated::all: break;
    }
    return false;
  }

  void check_branch_norm(const std::optional<NormDescription>& norm) const {
    const double fixed = architecture.name == kMuseGlimmer.name ? 1e-8 : model.final_norm.epsilon;
    refuse_if(norm && norm->epsilon != fixed, "that post_norm_eps");
  }

  // A layer that shares keys and values has those of the last two that don't: the global layer's
  // come last.
  void check_kv_source(const AttentionDescription& block) const {
    const auto layers = by_layer<AttentionDescription>(model);
    const std::int64_t own = std::ranges::count_if(
        layers, [](const AttentionDescription* layer) { return !layer->kv_source; });
    const std::int64_t source = own - (block.shape.window ? 2 : 1);
    refuse_if(source < 0 || layers[source]->module != block.kv_source,
              "keys and values shared from those layers");
  }

  void operator()(const AttentionDescription& block, std::int64_t layer) const {
    refuse_if(has_biases(block) && !architecture.biases, "biases in its attention");
    refuse_if(!has_biases(block) && block.shape.sinks, "no biases in its attention");
    refuse_if(architecture.heads_fill_width && block.out.inputs != model.width,
              "a head_dim other than hidden_size / num_attention_heads");
    refuse_if(rotates(block) != should_rotate(block, layer), "RoPE in just those layers");
    check_branch_norm(block.branch_norm);
    if (block.kv_source) check_kv_source(block);
  }

  void operator()(const MlpDescription& block, std::int64_t /*layer*/) const {
    refuse_if(block.activation != architecture.activation, "that activation function");
    refuse_if(has_biases(block) && !architecture.biases, "biases in its MLPs");
    refuse_if(first_of<ExpertsDescription>(model) != nullptr, "both dense and MoE layers");
  }

  void operator()(const ExpertsDescription& block, std::int64_t /*layer*/) const {
    refuse_if(block.activation != architecture.activation, "that activation function");
    refuse_if(!block.routing.normalizes && !block.routing.sigmoid, "norm_topk_prob turned off");
    refuse_if(block.shared && has_biases(*block.shared), "biases in its shared experts");
  }

  void operator()(const MambaDescription& block, std::int64_t /*layer*/) const {
    constexpr double kAsGoodAsInfinite = 1e30;
    refuse_if(has_biases(block), "biases in its Mamba projections");
    refuse_if(block.shape.dt_min > 0 || block.shape.dt_max < kAsGoodAsInfinite,
              "a time_step_limit");
    refuse_if(architecture.scale == Scale::stated && block.shape.outputs() != 2 * model.width,
              "a mamba_expand other than 2");
  }

  void operator()(const DeltaNetDescription& block, std::int64_t /*layer*/) const {
    refuse_if(block.shape.key_size != block.shape.value_size,
              "keys and values of different sizes in its linear attention");
    refuse_if(period_of(global_layers(model)) == 0, "full attention at uneven intervals");
  }

  void operator()(const ShortConvolutionDescription& block, std::int64_t /*layer*/) const {
    refuse_if(block.filter_bias, "conv_bias");
  }

  void operator()(const PerLayerInputDescription& /*block*/, std::int64_t /*layer*/) const {}
};

}  // namespace

void Architecture::refuse(std::string_view feature) const {
  throw InputError(
      "--to: llama.cpp can't run a {} model with {}, as this one has. Export it to a folder, with "
      "--merge",
      name, feature);
}

Architecture architecture_for(std::string_view model_type, const ModelDescription& model) {
  const Architecture architecture = of_family(model_type, model);
  const Check check{architecture, model};
  check.refuse_if(first_of<AttentionDescription>(model) == nullptr, "no attention at all");
  check.refuse_if(architecture.windows == Windows::periodic && period_of(global_layers(model)) == 0,
                  "full attention at uneven intervals");
  for (std::int64_t i = 0; i < std::ssize(model.blocks); ++i) {
    std::visit([&](const auto& block) { check(block, i / model.blocks_each_layer); },
               model.blocks[i]);
  }
  return architecture;
}

std::int64_t period_of(const std::vector<bool>& marked) {
  const std::int64_t period = std::ranges::find(marked, true) - marked.begin() + 1;
  for (std::int64_t layer = 0; layer < std::ssize(marked); ++layer) {
    if (marked[layer] != ((layer + 1) % period == 0)) return 0;
  }
  return period;
}

std::vector<bool> global_layers(const ModelDescription& model) {
  std::vector<bool> is_global;
  for (const AttentionDescription* attention : by_layer<AttentionDescription>(model))
    is_global.push_back(attention != nullptr && !attention->shape.window);
  return is_global;
}

}  // namespace ftune::gguf
