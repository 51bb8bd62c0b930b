#include "model/token_work.hpp"

#include <algorithm>
#include <string>
#include <variant>

namespace ftune {

std::int64_t weights_for_a_token(const Model& meta_model) {
  std::int64_t always = 0;
  std::int64_t in_experts = 0;
  const auto add = [&](const std::string& name, std::int64_t count) {
    (name.find(".experts.") == std::string::npos ? always : in_experts) += count;
  };
  for (const Parameter& parameter : meta_model.parameters) {
    if (parameter.role != Parameter::Role::embedding) add(parameter.name, parameter.value.numel());
  }
  for (const PackedWeight& packed : meta_model.packed)
    add(packed.name, packed.weight.rows * packed.weight.columns);
  if (!meta_model.description.tied) always -= meta_model.embedding.value.numel();
  for (const BlockDescription& block : meta_model.description.blocks) {
    if (const auto* experts = std::get_if<ExpertsDescription>(&block))
      return always + in_experts / experts->routing.experts * experts->routing.chosen;
  }
  return always + in_experts;
}

// A key that a token sees costs it as much as a row of weights for the scores, and one for the sum.
std::int64_t attention_as_weights(const ModelDescription& model, std::int64_t length) {
  std::int64_t weights = 0;
  for (const BlockDescription& block : model.blocks) {
    const auto* attention = std::get_if<AttentionDescription>(&block);
    if (attention == nullptr) continue;
    const AttentionShape& shape = attention->shape;
    weights +=
        2 * shape.heads * shape.head_size * std::min(length / 2, shape.window.value_or(length));
  }
  return weights;
}

}  // namespace ftune
