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

Model::Model(ModelDescription described, Tuning tuned, at::TensorOptions options,
             const Packer& packer, Spread on_ranks)
    : description(std::move(described)), tuning(std::move(tuned)), spread(std::move(on_ranks)) {
  Builder builder(tuning, options, packer, spread, units());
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
    builder.enter(Units::of_layer(std::ssize(blocks) / description.blocks_each_layer));
    blocks.push_back(
        std::visit([&](const auto& kind) { return make_block(kind, builder); }, block));
  }
  builder.enter(units().head());
  final_norm = builder.add_norm(description.final_norm);
  const Parameter output = description.tied
                               ? embedding
                               : add_table(description.head, Parameter::Role::matrix, tunes_head);
  head = {output.value, output.gradient, description.logit_scale, description.logit_cap};

  parameters = builder.parameters();
  packed = builder.packed();
  exchange = builder.make_exchange();
  check_targets(*this);
}

const Parameter& Model::held_table(const std::string& module) const {
  const std::string name = (description.tied ? description.embedding : module) + ".weight";
  return *std::ranges::find(parameters, name, &Parameter::name);
}

}  // namespace ftune
