// Qwen4, dense and MoE: Qwen3.5's layers among hyper-connections. Its attention picks keys with an
// indexer, which picks them all in a sequence that is within its budget.
#include <fmt/format.h>

#include "model/families/families.hpp"
#include "model/families/qwen3_5.hpp"
#include "model/families/wrapper.hpp"

namespace ftune::families {
namespace {

constexpr std::string_view kDefaults = R"({
  "num_key_value_heads": 2, "partial_rotary_factor": 1.0, "hc_count": 4, "hc_lowrank": 320,
  "indexer_budget": 2048, "num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": true})";

StreamMixerDescription mixer(const Config& config, const ModelDescription& model,
                             const std::string& module) {
  const std::int64_t width = model.width_of_streams();
  const std::int64_t rank = config.size("hc_lowrank");
  return {.norm = {module + ".hc_norm", width, model.final_norm.epsilon, /*offset=*/1},
          .in = {width,
                 {{module + ".input_mix_weight_down", rank}},
                 1 / static_cast<double>(model.streams)},
          .out = {rank, {{module + ".input_mix_weight_up", width}}},
          .injection = module + ".block_inject_weight"};
}

bool has_sigmoid_gate(const Config& config) {
  const std::string gate = config.text("output_gate_type", "silu");
  if (gate != "silu" && gate != "sigmoid")
    config.refuse("output_gate_type", "expected silu or sigmoid");
  return gate == "sigmoid";
}

ModelDescription describe(const Config& whole, bool has_experts) {
  const auto [text, root] = text_half(whole, {has_experts ? "qwen4_moe_text" : "qwen4_text"});
  const Config config = text.with_defaults(kDefaults);
  if (!config.ids("ple_layer_ids").empty())
    config.refuse("ple_layer_ids", "ftune has no n-gram embedding tables");
  ModelDescription model = as_wrapped_by_qwen(
      describe_qwen_hybrid(config, {root, has_experts, "indexed_attention"}), whole);
  model.streams = config.size("hc_count");
  if (model.streams < 2) config.refuse("hc_count", "expected 2 or more");

  for (std::size_t index = 0; index < model.blocks.size(); ++index) {
    BlockDescription& block = model.blocks[index];
    model.stream_mixers.push_back(mixer(config, model,
                                        fmt::format("{}.layers.{}.{}_hyper_connection", root,
                                                    index / 2, index % 2 == 0 ? "attn" : "mlp")));
    if (auto* attention = std::get_if<AttentionDescription>(&block)) {
      attention->norm.kind = NormDescription::Kind::none;
      model.carried.push_back(attention->module + ".indexer.");
      model.longest_sequence = {config.size("indexer_budget"), "indexed attention"};
    } else if (auto* delta_net = std::get_if<DeltaNetDescription>(&block)) {
      delta_net->norm.kind = NormDescription::Kind::none;
      delta_net->shape.sigmoid_gate = has_sigmoid_gate(config);
    } else if (auto* experts = std::get_if<ExpertsDescription>(&block)) {
      experts->norm.kind = NormDescription::Kind::none;
      experts->routing.normalizes = config.flag("norm_topk_prob");
    } else {
      std::get<MlpDescription>(block).norm.kind = NormDescription::Kind::none;
    }
  }
  model.stream_mixers.push_back(mixer(config, model, root + ".hyper_connection_mixer"));
  model.final_norm.kind = NormDescription::Kind::none;
  return model;
}

}  // namespace

ModelDescription qwen4(const Config& whole) { return describe(whole, /*has_experts=*/false); }
ModelDescription qwen4_moe(const Config& whole) { return describe(whole, /*has_experts=*/true); }

}  // namespace ftune::families
