#include "model/model.hpp"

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

Model::Model(ModelDescription described, Tuning tuned, at::TensorOptions options,
             const Packer& packer)
    : description(std::move(described)), tuning(std::move(tuned)) {
  Builder builder(tuning, options, packer);
  const auto add_table = [&](const std::string& module, Parameter::Role role, bool is_tuned) {
    return builder.add({.name = module + ".weight",
                        .role = role,
                        .tuned = is_tuned,
                        .value = builder.empty({description.vocabulary, description.width})});
  };
  const bool tunes_head = tuning.tunes(description.head);

  embedding = add_table(description.embedding, Parameter::Role::embedding,
                        tuning.tunes(description.embedding) || (description.tied && tunes_head));
  for (const BlockDescription& block : description.blocks) {
    blocks.push_back(
        std::visit([&](const auto& kind) { return make_block(kind, builder); }, block));
  }
  final_norm = builder.add_norm(description.final_norm);
  const Parameter output = description.tied
                               ? embedding
                               : add_table(description.head, Parameter::Role::matrix, tunes_head);
  head = {output.value, output.gradient, description.logit_scale, description.logit_cap};

  parameters = builder.parameters();
  packed = builder.packed();
  check_targets(*this);
}

}  // namespace ftune
