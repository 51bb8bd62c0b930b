#include "model/blocks/mlp.hpp"

namespace ftune {
namespace {

enum Slot : std::uint8_t { kInput, kGateUp, kInLowRank, kOutLowRank, kSlots };

FeedForward::Kept kept_in(const Saved& saved, Tile tile) {
  return {tile.of(saved[kGateUp]), tile.of(saved[kInLowRank]), tile.of(saved[kOutLowRank])};
}

}  // namespace

Mlp::Mlp(const MlpDescription& description, Builder& builder)
    : norm_(builder.add_norm(description.norm)), layers_(description, builder) {}

Saved Mlp::forward(Stream& stream, const Pass& whole) const {
  const Linear& in = layers_.in();
  const Activations normed = in.new_input(whole);
  const ops::Fp8 codes = in.new_quantized_input(whole);
  stream = {ops::add_norm(stream.residual, stream.branch, norm_, normed.values(), codes)};
  whole.show("norm", normed.values());
  stream.branch = scratch_like(stream.residual);

  Saved saved{stream.residual};
  if (whole.keeps_all) {
    const FeedForward::Kept all = layers_.new_kept(whole);
    saved.insert(saved.end(), {all.gate_up, all.in_low_rank, all.out_low_rank});
  }
  const FeedForward::Matrices matrices = layers_.fetch(whole);
  if (whole.decodes()) {
    layers_.decode(matrices, normed, codes, stream.branch, whole);
    return saved;
  }
  for_each_tile(whole.tile.rows, whole.tile_rows, [&](Tile tile) {
    const Pass pass = whole.on(tile);
    const auto kept =
        pass.keeps_all ? kept_in(saved, tile) : FeedForward::Kept{in.new_output(pass)};
    layers_.forward(matrices, normed.rows(tile), codes.rows(tile), kept, tile.of(stream.branch),
                    pass);
  });
  whole.show("down projection", stream.branch);
  return saved;
}

void Mlp::backward(Saved saved, const Gradients& gradients, const Pass& whole) const {
  const Linear& in = layers_.in();
  const bool kept_all = saved.size() == kSlots;
  const FeedForward::Matrices matrices = layers_.fetch(whole);
  for_each_tile(whole.tile.rows, whole.tile_rows, [&](Tile tile) {
    Pass pass = whole.on(tile);
    if (norm_.weight_gradient.defined()) pass.wants_input_gradient = true;
    const Tensor input = tile.of(saved[kInput]);
    const FeedForward::Kept kept = kept_all ? kept_in(saved, tile) : layers_.new_kept(pass);
    if (!kept_all) {
      const Activations normed = in.new_input(pass);
      const ops::Fp8 codes = in.new_quantized_input(pass);
      ops::add_norm(input, {}, norm_, normed.values(), codes);
      layers_.recompute(matrices, normed, codes, kept, pass);
    }

    const auto inner = layers_.backward(matrices, kept, gradients.branch.rows(tile), pass);
    const Tensor normed = in.learns() ? ops::scratch_for(norm_, input) : Tensor();
    if (pass.wants_input_gradient) {
      ops::add_norm_backward(input, norm_, inner.input, tile.of(gradients.stream), normed);
      pass.show("norm", tile.of(gradients.stream));
    } else if (in.learns()) {
      ops::add_norm(input, {}, norm_, normed);
    }
    in.backward_weights(inner.gate_up, normed, pass);
  });
}

}  // namespace ftune
