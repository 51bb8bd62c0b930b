#pragma once

#include <memory>
#include <vector>

#include "model/blocks/block.hpp"
#include "model/builder.hpp"
#include "model/description.hpp"
#include "ops/loss.hpp"
#include "ops/norm.hpp"
#include "tensor/parameter.hpp"

namespace ftune {

class Mtp;
namespace vision {
class Tower;
}  // namespace vision

// A description made of tensors. It has no forward pass of its own: lib/engine runs it.
struct Model {
  // The parameters are left uninitialised; see model/io/loading.hpp. On the meta device they take
  // no memory, which is enough for planning. Throws InputError if the tuning names a module that
  // the model doesn't have.
  Model(ModelDescription described, Tuning tuned, at::TensorOptions options,
        const Quantizer& quantizer = {}, Parallelism on_ranks = {});

  // This meta model, with its layers on partitions like these. It shares the tensors.
  Model split_like(const std::vector<Partition>& others) const;
  // This meta model, with passes that take the memory that they would under `placement`.
  Model placed_like(const Placement& placement) const;
  // All that a placement can move of it. `parallelism.placement` has no more than that.
  Placement movable() const;

  // That of the first partition, where batches start and losses end.
  at::Device device() const { return embedding.value.device(); }
  // One or more.
  const std::vector<Partition>& partitions() const { return parallelism.partitions; }
  std::int64_t partition_of_block(std::int64_t block) const {
    return parallelism.partition_of(Units::of_layer(block / description.blocks_each_layer));
  }
  // The spare columns that the blocks need in the stream's gradient.
  std::int64_t gradient_margin() const;
  std::int64_t layers() const {
    return std::ssize(description.blocks) / description.blocks_each_layer;
  }
  Units units() const { return {layers(), description.tied}; }
  // Whether the layer loop meets the terms of tensor/graph.hpp.
  bool can_be_captured() const;
  const World& world() const { return parallelism.world; }
  // The head's or the embedding's, as `parameters` has it.
  const Parameter& held_table(const std::string& module) const;
  // What a parameter's values are multiplied by, if they are codes in FP8. Otherwise undefined.
  Tensor fp8_scale(const Parameter& parameter) const;

  ModelDescription description;
  Tuning tuning;
  Parallelism parallelism;
  // Of the residual stream and its gradient: the weights', or fp32 if it would outgrow fp16.
  at::ScalarType stream_type;

  // What a pass computes with. When sharded or streamed, a unit's tensors are good only after its
  // fetch.
  std::shared_ptr<Exchange> exchange;
  Parameter embedding;
  std::optional<ops::TokenRows> embedding_rows;
  std::shared_ptr<const vision::Tower> tower;  // If it sees pictures. In the embedding's unit.
  std::vector<std::shared_ptr<const Block>> blocks;
  std::int64_t frozen_blocks = 0;  // The first ones, if nothing in or before them is tuned.
  // Whether the last block is needed only for the rows that predict a target.
  bool ends_on_targets = false;
  ops::Norm final_norm;
  ops::OutputLayer head;
  std::shared_ptr<const Mtp> mtp;  // If it is trained. It is in the head's unit.

  Updates updates;

  // What this rank holds.
  std::vector<Parameter> parameters;  // A tied weight is listed once, as the embedding.
  std::vector<PackedWeight> packed;   // The frozen weights that are in four bits instead.
  std::vector<std::string> absent;    // The weights of other ranks' experts.
  std::vector<Fp8Group> fp8_groups;
};

}  // namespace ftune
