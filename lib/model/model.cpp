#include "model/model.hpp"

#include <algorithm>
#include <utility>

#include <ATen/ops/full.h>

#include "model/blocks/attention.hpp"
#include "model/blocks/experts.hpp"
#include "model/blocks/mamba.hpp"
#include "model/blocks/mlp.hpp"
#include "model/blocks/normed_branch.hpp"
#include "model/targets.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

using BlockPointer = std::unique_ptr<const Block>;

BlockPointer with_norm(BlockPointer block, const std::optional<NormDescription>& norm,
                       Builder& builder) {
  if (!norm) return block;
  return std::make_unique<NormedBranch>(std::move(block), builder.add_norm(*norm));
}

BlockPointer make_block(const AttentionDescription& block, Builder& builder) {
  return with_norm(std::make_unique<Attention>(block, builder), block.branch_norm, builder);
}

BlockPointer make_block(const MlpDescription& block, Builder& builder) {
  return with_norm(std::make_unique<Mlp>(block, builder), block.branch_norm, builder);
}

BlockPointer make_block(const ExpertsDescription& block, Builder& builder) {
  return std::make_unique<Experts>(block, builder);
}

BlockPointer make_block(const MambaDescription& block, Builder& builder) {
  return std::make_unique<Mamba>(block, builder);
}

ops::OutputAdapter add_head_adapter(const ModelDescription& model, Builder& builder) {
  const peft::LoraSize size = builder.tuning().size(model.head);
  const Parameter a = builder.add({model.head + ".lora_A.weight", Parameter::Role::lora_a,
                                   /*tuned=*/true, builder.empty({size.rank, model.width})});
  const Parameter b = builder.add({model.head + ".lora_B.weight", Parameter::Role::lora_b,
                                   /*tuned=*/true, builder.empty({model.vocabulary, size.rank})});
  builder.add_update(model.head, {a.value, b.value, size.scale()});
  return {a.value, b.value, a.gradient, b.gradient, size.scale()};
}

}  // namespace

Model::Model(ModelDescription described, Tuning tuned, at::TensorOptions options,
             const Quantizer& quantizer, Parallelism on_ranks)
    : description(std::move(described)),
      tuning(std::move(tuned)),
      parallelism(std::move(on_ranks)) {
  if (description.outgrows_fp16 && options.dtype() == at::kHalf) {
    throw InputError(
        "this model's activations outgrow fp16, and would turn into NaN. Set model.precision to "
        "bf16, or to fp32 on a GPU that lacks it");
  }
  if (description.rounds_embedding_scale) {
    description.embedding_scale =
        at::full({}, description.embedding_scale, options.device(at::kCPU)).item<double>();
  }
  if (tuning.lora) join_expert_targets(description, tuning.lora->targets);
  if (parallelism.partitions.empty()) parallelism.partitions = {{options.device(), layers()}};
  Builder builder(tuning, options, quantizer, parallelism, units());
  const auto enter = [&](std::int64_t unit) {
    builder.enter(unit, partitions()[parallelism.partition_of(unit)].device);
  };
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
    enter(Units::of_layer(std::ssize(blocks) / description.blocks_each_layer));
    blocks.push_back(
        std::visit([&](const auto& kind) { return make_block(kind, builder); }, block));
  }
  enter(units().head());
  final_norm = builder.add_norm(description.final_norm);
  const Parameter output = description.tied
                               ? embedding
                               : add_table(description.head, Parameter::Role::matrix, tunes_head);
  head = {output.value, output.gradient, description.logit_scale, description.logit_cap};
  if (tuning.sizes.contains(description.head))
    head.adapter = add_head_adapter(description, builder);

  parameters = builder.parameters();
  packed = builder.packed();
  absent = builder.absent();
  fp8_groups = builder.fp8_groups();
  updates = builder.updates();
  exchange = builder.make_exchange();
  check_targets(*this);
}

Model Model::split_like(const std::vector<Partition>& others) const {
  Model meta_model = *this;
  meta_model.parallelism.partitions = others;
  for (Partition& partition : meta_model.parallelism.partitions) partition.device = at::kMeta;
  return meta_model;
}

std::int64_t Model::gradient_margin() const {
  std::int64_t margin = 0;
  for (const auto& block : blocks) margin = std::max(margin, block->gradient_margin());
  return margin;
}

// The hosts of a sharded model agree on each pass, which no graph can hold, and a graph is for one
// device.
bool Model::can_be_captured() const {
  return !parallelism.sharded && partitions().size() == 1 &&
         std::ranges::all_of(blocks, &Block::can_be_captured);
}

Tensor Model::fp8_scale(const Parameter& parameter) const {
  for (const Fp8Group& group : fp8_groups) {
    if (std::ranges::count(group.names, parameter.name) > 0) return group.scale;
  }
  return {};
}

const Parameter& Model::held_table(const std::string& module) const {
  const std::string name = (description.tied ? description.embedding : module) + ".weight";
  return *std::ranges::find(parameters, name, &Parameter::name);
}

}  // namespace ftune
