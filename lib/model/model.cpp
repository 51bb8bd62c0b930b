#include "model/model.hpp"

#include <algorithm>
#include <type_traits>
#include <utility>

#include <ATen/ops/tensor.h>

#include "model/blocks/attention.hpp"
#include "model/blocks/delta_net.hpp"
#include "model/blocks/experts.hpp"
#include "model/blocks/hyper_connection.hpp"
#include "model/blocks/mamba.hpp"
#include "model/blocks/mlp.hpp"
#include "model/blocks/mtp.hpp"
#include "model/blocks/per_layer_input.hpp"
#include "model/blocks/scaled_gradient.hpp"
#include "model/blocks/short_convolution.hpp"
#include "model/blocks/side_by_side.hpp"
#include "model/blocks/wrappers.hpp"
#include "model/targets.hpp"
#include "model/vision/tower.hpp"
#include "support/error.hpp"
#include "tensor/transfer.hpp"

namespace ftune {
namespace {

using BlockPointer = std::unique_ptr<const Block>;

// For a block whose products take the gradient that it is given.
template <typename Kind, typename... Arguments>
BlockPointer make_scaled(Builder& builder, Arguments&&... arguments) {
  const std::size_t first = builder.unclaimed_gradients();
  BlockPointer block = std::make_unique<Kind>(std::forward<Arguments>(arguments)..., builder);
  if (!builder.widens_stream()) return block;
  using enum ScaledGradient::Room;
  return std::make_unique<ScaledGradient>(std::move(block),
                                          std::is_same_v<Kind, Attention> ? below : above,
                                          builder.claim_gradients(first));
}

BlockPointer with_norm(BlockPointer block, const std::optional<NormDescription>& norm,
                       Builder& builder) {
  if (!norm) return block;
  return std::make_unique<NormedBranch>(std::move(block), builder.add_norm(*norm));
}

BlockPointer make_block(const AttentionDescription& block, Builder& builder) {
  return with_norm(make_scaled<Attention>(builder, block), block.branch_norm, builder);
}

BlockPointer make_block(const MlpDescription& block, Builder& builder) {
  return with_norm(make_scaled<Mlp>(builder, block), block.branch_norm, builder);
}

BlockPointer make_block(const ExpertsDescription& block, Builder& builder) {
  BlockPointer experts = make_scaled<Experts>(builder, block);
  if (!block.beside) return experts;
  const auto& [mlp, experts_norm, sum_norm] = *block.beside;
  auto sparse = std::make_unique<NormedBranch>(std::move(experts), builder.add_norm(experts_norm));
  BlockPointer plain = make_scaled<Mlp>(builder, mlp);
  auto dense =
      std::make_unique<NormedBranch>(std::move(plain), builder.add_norm(mlp.branch_norm.value()));
  return with_norm(std::make_unique<SideBySide>(std::move(dense), std::move(sparse)), sum_norm,
                   builder);
}

BlockPointer make_block(const MambaDescription& block, Builder& builder) {
  return make_scaled<Mamba>(builder, block);
}

BlockPointer make_block(const DeltaNetDescription& block, Builder& builder) {
  return make_scaled<DeltaNet>(builder, block);
}

BlockPointer make_block(const ShortConvolutionDescription& block, Builder& builder) {
  return make_scaled<ShortConvolution>(builder, block);
}

BlockPointer make_block(const PerLayerInputDescription& block, Builder& builder) {
  return with_norm(make_scaled<PerLayerInput>(builder, block), block.branch_norm, builder);
}

BlockPointer among_streams(BlockPointer block, const ModelDescription& model, std::int64_t index,
                           Builder& builder) {
  block = make_scaled<HyperConnection>(builder, std::move(block), model.stream_mixers[index],
                                       model.streams);
  if (index == 0) block = std::make_unique<SplitStream>(std::move(block), model.streams);
  if (index + 1 < std::ssize(model.blocks)) return block;
  return std::make_unique<MergedStreams>(std::move(block), model.stream_mixers.back(),
                                         model.streams, builder);
}

// What happens to the embedding goes around the first block, and a layer's scalar around its last.
BlockPointer make_block(const ModelDescription& model, std::int64_t index, Builder& builder) {
  BlockPointer block =
      std::visit([&](const auto& kind) { return make_block(kind, builder); }, model.blocks[index]);
  if (model.streams > 1) block = among_streams(std::move(block), model, index, builder);
  if (index == 0 && model.per_layer_embedding) {
    block = std::make_unique<PerLayerEmbedding>(std::move(block), *model.per_layer_embedding,
                                                model.vocabulary, builder);
  }
  if (index == 0 && model.embedding_norm)
    block =
        std::make_unique<NormedStream>(std::move(block), builder.add_norm(*model.embedding_norm));
  if (!model.layer_scalars.empty() && (index + 1) % model.blocks_each_layer == 0) {
    const std::string& name = model.layer_scalars[index / model.blocks_each_layer];
    block = std::make_unique<ScaledStream>(std::move(block),
                                           builder.add_constant(name, {1}, /*neutral=*/1));
  }
  return block;
}

std::shared_ptr<const Mtp> make_mtp(const MtpDescription& mtp, Builder& builder) {
  std::vector<BlockPointer> blocks;
  blocks.reserve(mtp.blocks.size());
  for (const BlockDescription& block : mtp.blocks)
    blocks.push_back(
        std::visit([&](const auto& kind) { return make_block(kind, builder); }, block));
  return std::make_shared<const Mtp>(mtp, std::move(blocks), builder);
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

// Together, the experts that a token uses then have about the rank of one dense projection.
void scale_expert_ranks(const ModelDescription& model, Tuning& tuning) {
  for (const BlockDescription& block : model.blocks) {
    const auto* experts = std::get_if<ExpertsDescription>(&block);
    if (experts == nullptr) continue;
    LoraRecipe own = tuning.lora.value();
    const std::int64_t rank = std::exchange(own.rank, own.rank / experts->routing.chosen);
    for (const std::string& module : {experts->in.module, experts->out.module}) {
      if (!tuning.adapts(module)) continue;
      if (own.rank == 0) {
        throw InputError(
            "lora.rank is {}, which lora.moe_rank_scaling can't divide among a token's {} experts. "
            "Raise it to at least that",
            rank, experts->routing.chosen);
      }
      tuning.sizes[module] = peft::size_of(own);
    }
  }
}

// Only a table that is neither trained whole nor tied to the embedding has rows of its own.
std::optional<ops::TokenRows> add_token_rows(const std::string& module, const Parameter& table,
                                             peft::TrainableTokens& tokens, Builder& builder) {
  if (table.tuned || table.name != module + ".weight") tokens.erase(module);
  if (!tokens.contains(module)) return std::nullopt;
  const std::vector<std::int32_t>& ids = tokens.at(module);
  const Parameter rows =
      builder.add({.name = module + std::string(peft::kTokenRows),
                   .role = Parameter::Role::token_rows,
                   .tuned = true,
                   .value = builder.empty({std::ssize(ids), table.value.size(1)}),
                   .stands_alone = false});
  return ops::TokenRows{at::tensor(at::ArrayRef(ids)).to(at::kLong), rows.value, rows.gradient};
}

// An MLP takes each row by itself. An MTP module reads all that it gives, and a tap adds to all.
bool needs_last_block_for_targets_alone(const ModelDescription& model, std::int64_t taps) {
  const std::int64_t layers = std::ssize(model.blocks) / model.blocks_each_layer;
  return model.blocks.size() > 1 && std::holds_alternative<MlpDescription>(model.blocks.back()) &&
         model.streams == 1 && !model.trains_mtp() && taps < layers;
}

bool tunes_embedding(const ModelDescription& model, const Tuning& tuning) {
  return tuning.tunes(model.embedding) || (model.tied && tuning.tunes(model.head));
}

}  // namespace

Model::Model(ModelDescription described, Tuning tuned, at::TensorOptions options,
             const Quantizer& quantizer, Parallelism on_ranks)
    : description(std::move(described)),
      tuning(std::move(tuned)),
      parallelism(std::move(on_ranks)),
      stream_type(description.outgrows_fp16 && options.dtype() == at::kHalf
                      ? at::kFloat
                      : options.dtype().toScalarType()) {
  const bool widens_stream = options.dtype() != stream_type;
  if (widens_stream && tuning.fp8) {
    throw InputError(
        "this model's activations outgrow fp16, which is all that FP8 products give here. Set "
        "model.quantization to nf4 or none, or model.precision to bf16");
  }
  if (description.sees_pictures()) tuning.tower = description.tower.value().roots;
  if (tuning.lora) {
    expand_all(description, tuning);
    join_expert_targets(description, tuning.lora->targets);
    join_expert_targets(description, tuning.lora->exclude);
    // Whoever merges the adapter only carries the module along, and so knows none of its experts.
    if (description.trains_mtp())
      tuning.lora->exclude.push_back(description.mtp.value().prefix + "*.experts.*");
    if (tuning.lora->moe_rank_scaling) scale_expert_ranks(description, tuning);
  }
  if (parallelism.partitions.empty()) parallelism.partitions = {{options.device(), layers()}};
  parallelism.placement = parallelism.placement.within(movable());
  const Placement& placement = parallelism.placement;
  Builder builder(tuning, options, quantizer, parallelism, units());
  if (widens_stream) builder.widen_stream();
  if (description.rounds_embedding_scale)
    description.embedding_scale = builder.rounded(description.embedding_scale);
  const auto enter = [&](std::int64_t unit) {
    builder.enter(unit, partitions()[parallelism.partition_of(unit)].device);
  };
  const auto add_table = [&](const std::string& module, Parameter::Role role, bool is_tuned,
                             bool on_host) {
    const std::vector shape{description.vocabulary, description.width};
    return builder.add_matrix(
        {.name = module + ".weight",
         .role = role,
         .tuned = is_tuned,
         .value = on_host ? empty_on_host(shape, builder.options()) : builder.empty(shape),
         .on_host = on_host});
  };
  const bool tunes_head = tuning.tunes(description.head);

  embedding = add_table(description.embedding, Parameter::Role::embedding,
                        tunes_embedding(description, tuning),
                        description.tied ? placement.head : placement.embedding);
  embedding_rows = add_token_rows(description.embedding, embedding, tuning.tokens, builder);
  if (description.sees_pictures())
    tower = std::make_shared<const vision::Tower>(description.tower.value(), builder);
  for (std::int64_t index = 0; index < std::ssize(description.blocks); ++index) {
    enter(Units::of_layer(index / description.blocks_each_layer));
    blocks.push_back(make_block(description, index, builder));
    if (frozen_blocks == index && std::ranges::none_of(builder.parameters(), &Parameter::tuned))
      ++frozen_blocks;
  }
  ends_on_targets = needs_last_block_for_targets_alone(description, tower ? tower->taps() : 0);
  enter(units().head());
  final_norm = builder.add_norm(description.final_norm);
  const Parameter output = description.tied ? embedding
                                            : add_table(description.head, Parameter::Role::matrix,
                                                        tunes_head, placement.head);
  head = {output.value, output.gradient, description.logit_scale, description.logit_cap};
  head.weight_additions = output.additions;
  head.rows = add_token_rows(description.head, output, tuning.tokens, builder);
  if (description.tied) head.rows = embedding_rows;
  if (tuning.adapts_head(description)) head.adapter = add_head_adapter(description, builder);
  if (description.trains_mtp()) mtp = make_mtp(description.mtp.value(), builder);

  parameters = builder.parameters();
  packed = builder.packed();
  absent = builder.absent();
  fp8_groups = builder.fp8_groups();
  updates = builder.updates();
  exchange = builder.make_exchange(tower && tower->is_trained());
  check_targets(*this);
}

Model Model::split_like(const std::vector<Partition>& others) const {
  Model meta_model = *this;
  meta_model.parallelism.partitions = others;
  for (Partition& partition : meta_model.parallelism.partitions) partition.device = at::kMeta;
  return meta_model;
}

Model Model::placed_like(const Placement& placement) const {
  Model meta_model = *this;
  meta_model.parallelism.placement = placement.within(movable());
  return meta_model;
}

Placement Model::movable() const {
  const std::int64_t trained = tuning.training ? units().count() : 0;
  Placement all{.optimizer = trained, .gradients = trained};
  if (parallelism.sharded || parallelism.expert_ranks > 1 || partitions().size() > 1) return all;
  const bool embedding_is_frozen = !tuning.training || !tunes_embedding(description, tuning);
  const bool head_is_frozen = !tuning.training || !tuning.tunes(description.head);
  all.embedding = embedding_is_frozen && !description.tied;
  all.head = description.tied ? embedding_is_frozen : head_is_frozen;
  if (!tuning.training || tuning.lora) all.layers = layers();
  return all;
}

std::int64_t Model::gradient_margin() const {
  std::int64_t margin = 0;
  for (const auto& block : blocks) margin = std::max(margin, block->gradient_margin());
  return margin;
}

// The hosts of a sharded model agree on each pass, which no graph can hold, and a graph is for one
// device. Streaming keeps state on the host.
bool Model::can_be_captured() const {
  return !parallelism.sharded && partitions().size() == 1 && parallelism.placement.layers == 0 &&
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
