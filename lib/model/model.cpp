#include "model/model.hpp"

#include <algorithm>
#include <utility>

#include "model/attention.hpp"
#include "model/mlp.hpp"
#include "model/targets.hpp"

namespace ftune {
namespace {

std::unique_ptr<const Block> make_block(const AttentionDescription& block, Builder& builder) {
  return std::make_unique<Attention>(block, builder);
}

std::unique_ptr<const Block> make_block(const MlpDescription& block, Builder& builder) {
  return std::make_unique<Mlp>(block, builder);
}

}  // namespace

Model::Model(ModelDescription described, Tuning tuned, at::TensorOptions options)
    : description(std::move(described)), tuning(std::move(tuned)) {
  Builder builder(tuning, options);
  const auto add_table = [&](const std::string& module, bool is_tuned) {
    return builder.add({.name = module + ".weight",
                        .tuned = is_tuned,
                        .value = builder.empty({description.vocabulary, description.width})});
  };
  const bool tunes_head = tuning.tunes(description.head);

  embedding = add_table(description.embedding,
                        tuning.tunes(description.embedding) || (description.tied && tunes_head));
  for (const BlockDescription& block : description.blocks) {
    blocks.push_back(
        std::visit([&](const auto& kind) { return make_block(kind, builder); }, block));
  }
  final_norm = builder.add_norm(description.final_norm);
  const Parameter output = description.tied ? embedding : add_table(description.head, tunes_head);
  head = {output.value, output.gradient, description.logit_scale, description.logit_cap};

  parameters = std::move(builder).finish();
  check_targets(*this);
}

Footprint Model::footprint() const {
  const std::int64_t element = embedding.value.element_size();
  Footprint total{.logits_per_target = description.vocabulary * element};
  for (const Parameter& parameter : parameters) {
    const Tensor& value = parameter.value;
    total.state += value.numel() * element;
    if (!parameter.gradient.defined()) continue;
    const int copies = parameter.master.is_same(value) ? 3 : 4;  // Gradient, two moments, master.
    total.state += value.numel() * copies * parameter.gradient.element_size();
  }
  for (const auto& block : blocks) {
    const BlockFootprint own = block->footprint();
    total.saved_per_token += own.saved * element;
    total.working_per_token = std::max(total.working_per_token, own.working * element);
  }
  return total;
}

}  // namespace ftune
