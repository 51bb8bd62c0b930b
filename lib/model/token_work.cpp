#include "model/token_work.hpp"

#include <algorithm>
#include <string>
#include <variant>

#include <c10/util/accumulate.h>

#include "model/vision/tower.hpp"

namespace ftune {
namespace {

// For all `rows` that enter it. They are fewer, by `per_token`, once they are merged.
std::int64_t weights_in(const vision::Chain& chain, std::int64_t rows, std::int64_t per_token) {
  std::int64_t weights = 0;
  for (const vision::StepDescription& step : chain) {
    if (const auto* linear = std::get_if<LinearDescription>(&step.kind)) {
      for (const Projection& part : linear->parts) weights += rows * linear->inputs * part.outputs;
    } else if (const auto* product = std::get_if<vision::Product>(&step.kind)) {
      weights += rows * c10::multiply_integers(product->shape);
    } else if (const auto* attention = std::get_if<vision::SelfAttention>(&step.kind)) {
      weights += rows * 2 * attention->heads * attention->head_size * rows;
    } else if (const auto* residual = std::get_if<vision::Residual>(&step.kind)) {
      weights += weights_in(residual->branch, rows, per_token);
    } else if (const auto* parallel = std::get_if<vision::Parallel>(&step.kind)) {
      for (const vision::Chain& each : parallel->chains)
        weights += weights_in(each, rows, per_token);
    } else if (std::holds_alternative<vision::Merge>(step.kind)) {
      rows /= per_token;
    }
  }
  return weights;
}

}  // namespace

std::int64_t weights_for_a_token(const Model& meta_model) {
  std::int64_t always = 0;
  std::int64_t in_experts = 0;
  const auto add = [&](const std::string& name, std::int64_t count) {
    if (meta_model.tuning.is_in_tower(name)) return;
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

std::int64_t weights_for_pictures(const Model& model, std::span<const Picture> pictures) {
  if (!model.tower) return 0;
  const vision::Description& tower = model.description.tower.value();
  const std::int64_t per_token = tower.merge * tower.merge;
  std::int64_t weights = 0;
  for (const Picture& picture : pictures) {
    for (const PictureView& view : picture.views) {
      const std::int64_t patches = view.token_count * per_token;
      weights += weights_in(tower.steps, patches, per_token);
      for (const vision::Tap& tap : tower.taps)
        weights += weights_in(tap.chain, patches, per_token);
    }
  }
  // A trained tower runs again for its backward pass, which takes twice as long.
  constexpr std::int64_t kTripsIfTrained = 4;
  return model.tower->is_trained() ? kTripsIfTrained * weights : weights;
}

// A token meets about 12 · width² weights in a layer, and a step costs it three forward passes.
double cost_of_pictures(const Model& model, std::span<const Picture> pictures) {
  const std::int64_t width = model.description.width;
  return static_cast<double>(weights_for_pictures(model, pictures)) /
         static_cast<double>(width * width * 12 * model.layers() * 3);
}

}  // namespace ftune
