#include "model/mlp.hpp"

#include "ops/gate.hpp"
#include "ops/low_rank.hpp"

namespace ftune {
namespace {

enum Slot : std::uint8_t { kInput, kGateUp, kInLowRank, kOutLowRank, kSlots };

Saved rows_of(Saved saved, Tile tile) {
  for (Tensor& tensor : saved) tensor = tile.of(tensor);
  return saved;
}

}  // namespace

Mlp::Mlp(const MlpDescription& description, Builder& builder)
    : norm_(builder.add_norm(description.norm)),
      in_(description.in, builder),
      out_(description.out, builder),
      activation_(description.activation) {}

// Room for what a backward pass over the rows of `pass` reads.
Saved Mlp::new_saved(const Tensor& input, const Pass& pass) const {
  return {input, in_.new_output(pass), in_.new_low_rank(pass), out_.new_low_rank(pass)};
}

// Whether the adapters' products are made in passing. A decoding step has too few rows to gain.
bool Mlp::fuses(const Pass& pass) const {
  return is_gated(activation_) && !pass.decodes() && in_.is_plain_lora(pass) &&
         out_.is_plain_lora(pass);
}

// Returns the last projection's input, with its low-rank product, which `own` gets too.
Activations Mlp::activate(const Saved& own, const Pass& pass, const ops::Fp8& codes) const {
  Activations gated = out_.new_input(pass);
  if (fuses(pass)) {
    ops::gate_low_rank(activation_, own[kGateUp], gated.values(), out_.through_a(gated));
    out_.keep_low_rank(gated, own[kOutLowRank]);
  } else {
    ops::gate(activation_, own[kGateUp], gated.values(), codes);
    out_.project_down(gated, own[kOutLowRank], pass);
  }
  return gated;
}

Saved Mlp::forward(Stream& stream, const Pass& whole) const {
  const Activations normed = in_.new_input(whole);
  const ops::Fp8 normed_codes = in_.new_quantized_input(whole);
  stream = {ops::add_norm(stream.residual, stream.branch, norm_, normed.values(), normed_codes)};
  whole.show("norm", normed.values());
  stream.branch = out_.new_output(whole);
  Saved saved = whole.keeps_all ? new_saved(stream.residual, whole) : Saved{stream.residual};

  const Tensor in_matrix = in_.fetch(whole);
  const Tensor out_matrix = out_.fetch(whole);
  for_each_tile(whole.tile.rows, whole.tile_rows, [&](Tile tile) {
    const Pass pass = whole.on(tile);
    const Saved own =
        pass.keeps_all ? rows_of(saved, tile) : Saved{{}, in_.new_output(pass), {}, {}};
    in_.forward(in_matrix, normed.rows(tile), own[kGateUp], own[kInLowRank], pass,
                normed_codes.rows(tile));
    pass.show("gate and up projections", own[kGateUp]);
    const ops::Fp8 gated_codes = out_.new_quantized_input(pass);
    const Activations gated = activate(own, pass, gated_codes);
    pass.show("activation", gated.values());
    out_.multiply(out_matrix, gated, tile.of(stream.branch), gated_codes);
  });
  whole.show("down projection", stream.branch);
  return saved;
}

void Mlp::backward(Saved saved, const Gradients& gradients, const Pass& whole) const {
  const bool kept_all = saved.size() == kSlots;
  const Tensor in_matrix = in_.fetch(whole);
  const Tensor out_matrix = out_.fetch(whole);
  for_each_tile(whole.tile.rows, whole.tile_rows, [&](Tile tile) {
    const Pass pass = whole.on(tile);
    const Activations gradient = gradients.branch.rows(tile);
    Saved own = kept_all ? rows_of(saved, tile) : new_saved(tile.of(saved[kInput]), pass);
    if (!kept_all) {
      const Activations normed = in_.new_input(pass);
      const ops::Fp8 codes = in_.new_quantized_input(pass);
      ops::add_norm(own[kInput], {}, norm_, normed.values(), codes);
      in_.forward(in_matrix, normed, own[kGateUp], own[kInLowRank], pass, codes);
      if (out_.margin() > 0) activate(own, pass);
    }

    const Activations gate_up_gradient = in_.new_gradient(pass);
    const ops::Fp8 gradient_codes = in_.new_quantized_gradient(pass);
    {
      // The fused op works in place, or this would be where memory peaks.
      const Tensor gated_gradient = fuses(pass)
                                        ? gate_up_gradient.values().narrow(1, 0, out_.inputs())
                                        : out_.new_input_gradient(pass);
      ops::low_rank(out_.through_b(gradient, own[kOutLowRank]));
      out_.multiply_back(out_matrix, gradient, gated_gradient, pass);
      pass.show("down projection", gated_gradient);
      const auto adapters = in_.through_b(gate_up_gradient, own[kInLowRank]);
      if (fuses(pass)) {
        ops::gate_low_rank_backward(activation_, own[kGateUp], gate_up_gradient.values(), adapters,
                                    out_.into_a(gradient));
      } else {
        const Tensor& gated = gated_gradient;
        ops::gate_backward(activation_, own[kGateUp], gated_gradient, gate_up_gradient.values(),
                           gated, gradient_codes);
        out_.backward_weights(gradient, gated, pass);
        ops::low_rank(adapters);
      }
      pass.show("activation", gate_up_gradient.values());
    }

    const Tensor normed_gradient = in_.new_input_gradient(pass);
    in_.multiply_back(in_matrix, gate_up_gradient, normed_gradient, pass, gradient_codes);
    pass.show("gate and up projections", normed_gradient);
    const Tensor normed =
        ops::add_norm_backward(own[kInput], norm_, normed_gradient, tile.of(gradients.stream));
    pass.show("norm", tile.of(gradients.stream));
    in_.backward_weights(gate_up_gradient, normed, pass);
  });
}

}  // namespace ftune
