#include "model/gguf/hyperparameters.hpp"

#include <algorithm>
#include <functional>

#include "support/log.hpp"
#include "support/strings.hpp"

namespace ftune::gguf {
namespace {

using Windows = Architecture::Windows;

// One number, unless the layers differ.
Value for_layers(const std::vector<std::int32_t>& numbers) {
  if (std::ranges::adjacent_find(numbers, std::not_equal_to()) != numbers.end()) return numbers;
  return std::int64_t{numbers.front()};
}

std::optional<std::int64_t> window_of(const ModelDescription& model) {
  for (const AttentionDescription* attention : by_layer<AttentionDescription>(model)) {
    if (attention != nullptr && attention->shape.window) return attention->shape.window;
  }
  return std::nullopt;
}

// Servers keep within it, so it ends where llama.cpp and the model would part ways.
std::int64_t context_length(const Architecture& architecture, const Config& config,
                            const ModelDescription& model) {
  constexpr std::int64_t kIfUnstated = 131'072;  // Only Gemma's configs leave it out.
  std::int64_t length = config.size("max_position_embeddings", kIfUnstated);
  const auto limit = [&](std::int64_t tokens, std::string_view reason) {
    if (tokens >= length) return;
    length = tokens;
    log::info("The file's context length is {}: {}", count_of(tokens, "token"), reason);
  };
  if (model.longest_sequence)
    limit(model.longest_sequence->tokens, "beyond that, the model has other RoPE frequencies");
  if (const auto window = window_of(model); window && architecture.windows == Windows::ignored)
    limit(*window, "llama.cpp has no sliding window for this family");
  return length;
}

void add_windows(Metadata& keys, const Architecture& architecture, const ModelDescription& model) {
  if (architecture.windows == Windows::ignored) return;
  const std::optional<std::int64_t> window = window_of(model);
  if (window) keys["attention.sliding_window"] = *window;
  std::vector<bool> layers = global_layers(model);
  if (architecture.windows == Windows::listed) {
    layers.flip();
    keys["attention.sliding_window_pattern"] = layers;
  } else if (window) {
    keys["attention.sliding_window_pattern"] = period_of(layers);
  }
}

void add_attention(Metadata& keys, const Architecture& architecture,
                   const ModelDescription& model) {
  const AttentionDescription& first = *first_of<AttentionDescription>(model);
  const bool has_two_sizes = architecture.scale == Architecture::Scale::one;
  std::vector<std::int32_t> kv_heads;
  std::int64_t sharing = 0;
  for (const AttentionDescription* attention : by_layer<AttentionDescription>(model)) {
    kv_heads.push_back(attention != nullptr ? static_cast<int>(attention->shape.kv_heads) : 0);
    if (attention == nullptr) continue;
    const std::string kind = has_two_sizes && attention->shape.window ? "_swa" : "";
    keys["attention.key_length" + kind] = keys["attention.value_length" + kind] =
        attention->shape.head_size;
    if (attention->kv_source) keys["attention.shared_kv_layers"] = ++sharing;
  }
  keys["attention.head_count"] = first.shape.heads;
  // Elsewhere, a count of 0 is what marks a recurrent layer.
  keys["attention.head_count_kv"] = first_of<DeltaNetDescription>(model) != nullptr
                                        ? Value(first.shape.kv_heads)
                                        : for_layers(kv_heads);
  add_windows(keys, architecture, model);
}

void add_mlps(Metadata& keys, const ModelDescription& model) {
  const auto dense = by_layer<MlpDescription>(model);
  const auto sparse = by_layer<ExpertsDescription>(model);
  std::vector<std::int32_t> widths;
  for (std::size_t layer = 0; layer < dense.size(); ++layer) {
    std::int64_t width = dense[layer] != nullptr ? dense[layer]->out.inputs : 0;
    if (const ExpertsDescription* experts = sparse[layer])
      width = experts->beside ? experts->beside->mlp.out.inputs : experts->out.each.inputs;
    widths.push_back(static_cast<std::int32_t>(width));
  }
  keys["feed_forward_length"] = for_layers(widths);
}

void add_experts(Metadata& keys, const ExpertsDescription& block) {
  const ops::Routing& routing = block.routing;
  keys["expert_count"] = routing.experts;
  keys["expert_used_count"] = routing.chosen;
  keys["expert_feed_forward_length"] = block.out.each.inputs;
  if (block.shared) keys["expert_shared_feed_forward_length"] = block.shared->out.inputs;
  if (block.latent) keys["moe_latent_size"] = block.in.each.inputs;
  if (!routing.sigmoid) return;
  keys["expert_shared_count"] = std::int64_t{1};
  keys["expert_weights_norm"] = routing.normalizes;
  keys["expert_weights_scale"] = routing.scale;
  if (routing.kept_groups == routing.groups) return;
  keys["expert_group_count"] = routing.groups;
  keys["expert_group_used_count"] = routing.kept_groups;
}

void add_mamba(Metadata& keys, const ops::MambaShape& shape) {
  keys["ssm.conv_kernel"] = shape.taps;
  keys["ssm.inner_size"] = shape.outputs();
  keys["ssm.state_size"] = shape.state_size;
  keys["ssm.time_step_rank"] = shape.heads;
  keys["ssm.group_count"] = shape.groups;
}

// How M-RoPE shares out the pairs between time, height and width. For text, it makes no difference.
std::vector<std::int32_t> rope_sections(const Config& config, const ModelDescription& model) {
  const auto pairs = static_cast<int>(first_of<AttentionDescription>(model)->frequencies.size());
  std::vector<std::int32_t> sections = config.section("rope_parameters").ids("mrope_section");
  if (sections.empty()) sections = {(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3};
  sections.resize(4);
  return sections;
}

void add_delta_net(Metadata& keys, const ops::DeltaShape& shape, const Config& config,
                   const ModelDescription& model) {
  keys["ssm.conv_kernel"] = shape.taps;
  keys["ssm.inner_size"] = shape.outputs();
  keys["ssm.state_size"] = shape.key_size;
  keys["ssm.time_step_rank"] = shape.value_heads;
  keys["ssm.group_count"] = shape.key_heads;
  keys["full_attention_interval"] = period_of(global_layers(model));
  keys["rope.dimension_sections"] = rope_sections(config, model);
}

void add_multipliers(Metadata& keys, const Architecture& architecture,
                     const ModelDescription& model) {
  if (architecture.scale == Architecture::Scale::stated) {
    const AttentionDescription& attention = *first_of<AttentionDescription>(model);
    keys["attention.scale"] = attention.scale;
    keys["residual_scale"] = attention.out.scale;
    keys["embedding_scale"] = model.embedding_scale;
    keys["logit_scale"] = 1 / model.logit_scale;
  } else if (model.embedding_norm) {
    keys["logit_scale"] = model.logit_scale;
  }
  // Without the key, some have a cap of 30.
  if (model.logit_cap > 0 || model.rounds_embedding_scale || model.embedding_norm)
    keys["final_logit_softcapping"] = model.logit_cap;
}

}  // namespace

Metadata hyperparameters(const Architecture& architecture, const Config& config,
                         const ModelDescription& model) {
  Metadata keys{{"block_count", std::ssize(model.blocks) / model.blocks_each_layer},
                {"context_length", context_length(architecture, config, model)},
                {"embedding_length", model.width},
                {"vocab_size", model.vocabulary},
                {"attention.layer_norm_rms_epsilon", model.final_norm.epsilon}};
  add_attention(keys, architecture, model);
  add_mlps(keys, model);
  add_multipliers(keys, architecture, model);
  if (const auto* block = first_of<ExpertsDescription>(model)) add_experts(keys, *block);
  if (const auto* block = first_of<MambaDescription>(model)) add_mamba(keys, block->shape);
  if (const auto* block = first_of<DeltaNetDescription>(model))
    add_delta_net(keys, block->shape, config, model);
  if (const auto* block = first_of<ShortConvolutionDescription>(model))
    keys["shortconv.l_cache"] = block->taps;
  if (!model.layer_scalars.empty()) {
    keys["embedding_length_per_layer_input"] =
        model.per_layer_embedding ? model.per_layer_embedding->norm.width : 0;
  }
  return keys;
}

}  // namespace ftune::gguf
