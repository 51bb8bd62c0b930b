#include "model/blocks/per_layer_input.hpp"

#include <cmath>
#include <numbers>

#include "ops/gate.hpp"
#include "ops/gradient_scale.hpp"
#include "ops/gradient_sum.hpp"
#include "ops/rows.hpp"

namespace ftune {
namespace {

constexpr double kHalfPower = 1 / std::numbers::sqrt2;

enum Slot : std::uint8_t { kInput, kGateUp, kInLowRank, kOutLowRank };

}  // namespace

PerLayerEmbedding::PerLayerEmbedding(std::unique_ptr<const Block> inner,
                                     const PerLayerEmbeddingDescription& description,
                                     std::int64_t vocabulary, Builder& builder)
    : Wrapper(std::move(inner)),
      name_(description.table),
      picture_id_(description.picture_id),
      table_(builder.add_lookup_table(description.table,
                                      {vocabulary, description.projection.parts.front().outputs})),
      table_scale_(builder.rounded(std::sqrt(description.norm.width))),
      first_gradient_(builder.unclaimed_gradients()),
      projection_(description.projection, builder),
      norm_(builder.add_norm(description.norm)),
      gradients_(builder.claim_gradients(first_gradient_)) {}

Sharing PerLayerEmbedding::sharing() const {
  Sharing all = inner().sharing();
  all.leaves.push_back(name_);
  return all;
}

Tensor PerLayerEmbedding::ids_of(const Batch& batch) const {
  if (batch.pictures.runs.empty()) return batch.ids;
  Tensor ids = batch.ids.clone();
  for (const Tile run : batch.pictures.runs) run.of(ids).fill_(picture_id_);
  return ids;
}

Tensor PerLayerEmbedding::by_layer(const Tensor& side_by_side) const {
  return side_by_side.view({-1, norm_.weight.size(0)});
}

Saved PerLayerEmbedding::forward(Stream& stream, const Pass& whole) const {
  if (whole.repeats) return inner().forward(stream, whole);
  const Tensor inputs = ops::gather_rows(table_.value, ids_of(whole.batch), table_scale_);
  for_each_tile(whole.tile.rows, whole.tile_rows, [&](Tile tile) {
    const Pass pass = whole.on(tile);
    const Tensor projected = projection_.new_output(pass);
    projection_.apply(tile.of(stream.residual), projected, pass);
    const Tensor normed = scratch_like(projected);
    ops::add_norm(by_layer(projected), {}, norm_, by_layer(normed));
    tile.of(inputs).add_(normed).mul_(kHalfPower);
  });
  whole.show("per-layer embeddings", inputs);
  (*whole.shared)[name_] = {inputs};
  return inner().forward(stream, whole);
}

void PerLayerEmbedding::backward(Saved saved, const Gradients& gradients, const Pass& whole) const {
  const Tensor embedded = ops::as_type(saved.front(), norm_.weight.scalar_type());
  inner().backward(std::move(saved), gradients, whole);
  const Tensor gradient = whole.shared->at(name_).gradient.mul_(kHalfPower);
  const auto through_projection = [&] {
    project_backward(embedded, gradient, gradients.stream, whole);
  };
  if (whole.gradient_level.defined()) {
    const Tensor scale = ops::scale_to_level(gradient, whole.gradient_level);
    gradient.mul_(scale);
    ops::while_scaled({&gradients.stream, 1}, scale,
                      [&] { ops::while_scaled(gradients_, scale, through_projection); });
    if (table_.gradient.defined()) gradient.div_(scale);
  } else {
    through_projection();
  }
  if (table_.gradient.defined()) {
    // A picture's tokens read the row for padding, which transformers never trains.
    for (const Tile run : whole.batch.pictures.runs) run.of(gradient).zero_();
    ops::add_to_rows(table_.gradient_sum(), whole.batch.ids, gradient, table_scale_);
  }
  whole.show("per-layer embeddings", gradients.stream);
}

void PerLayerEmbedding::project_backward(const Tensor& embedded, const Tensor& gradient,
                                         const Tensor& of_stream, const Pass& whole) const {
  for_each_tile(whole.tile.rows, whole.tile_rows, [&](Tile tile) {
    const Pass pass = whole.on(tile);
    const Tensor projected = projection_.new_output(pass);
    projection_.apply(tile.of(embedded), projected, pass);
    const Tensor projected_gradient = scratch_like(projected).zero_();
    ops::add_norm_backward(by_layer(projected), norm_,
                           by_layer(ops::as_type(tile.of(gradient), projected.scalar_type())),
                           by_layer(projected_gradient));
    tile.of(of_stream).add_(
        projection_.apply_backward(tile.of(embedded), projected_gradient, pass));
  });
}

PerLayerInput::PerLayerInput(const PerLayerInputDescription& description, Builder& builder)
    : source_(description.source),
      columns_{description.layer * description.out.inputs, description.out.inputs},
      in_(description.in, builder),
      out_(description.out, builder),
      activation_(description.activation) {}

Saved PerLayerInput::forward(Stream& stream, const Pass& pass) const {
  const Tensor input = ops::add(stream.residual, stream.branch);
  const Tensor own = columns_.columns_of(pass.shared->at(source_).value);
  stream = {input, scratch_like(input)};
  Saved saved{input, scratch({pass.tile.rows, 2 * columns_.rows}, own.options()),
              in_.new_low_rank(pass), out_.new_low_rank(pass)};
  const std::vector<Tensor> halves = saved[kGateUp].chunk(2, 1);
  const Activations with_margin = in_.new_input(pass);
  ops::copy_rows(with_margin.values(), ops::as_type(input, own.scalar_type()));
  in_.forward(in_.fetch(pass), with_margin, halves[0], saved[kInLowRank], pass);
  ops::copy_rows(halves[1], own);

  const Activations gated = out_.new_input(pass);
  ops::gate(activation_, saved[kGateUp], gated.values());
  out_.forward(out_.fetch(pass), gated, stream.branch, saved[kOutLowRank], pass);
  pass.show("per-layer input", stream.branch);
  return saved;
}

void PerLayerInput::backward(Saved saved, const Gradients& gradients, const Pass& pass) const {
  const Tensor gated =
      out_.backward_input(out_.fetch(pass), gradients.branch, saved[kOutLowRank], pass);
  const Tensor gate_up_gradient = scratch_like(saved[kGateUp]);
  ops::gate_backward(activation_, saved[kGateUp], gated, gate_up_gradient, gated);
  out_.backward_weights(gradients.branch, gated, pass);

  const std::vector<Tensor> halves = gate_up_gradient.chunk(2, 1);
  const Tensor of_own = columns_.columns_of(pass.shared->at(source_).gradient);
  if (pass.gradient_scale.defined()) {
    of_own.addcdiv_(halves[1], pass.gradient_scale);
  } else {
    ops::copy_rows(of_own, halves[1]);
  }
  const Activations gate_gradient = in_.new_gradient(pass);
  ops::copy_rows(gate_gradient.values(), halves[0]);
  const Tensor input_gradient =
      in_.backward_input(in_.fetch(pass), gate_gradient, saved[kInLowRank], pass);
  in_.backward_weights(gate_gradient, ops::as_type(saved[kInput], gated.scalar_type()), pass);
  ops::scaled_sum(gradients.stream, input_gradient, {}, gradients.stream);
  pass.show("per-layer input", gradients.stream);
}

}  // namespace ftune
