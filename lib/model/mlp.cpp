#include "model/mlp.hpp"

#include "ops/gate.hpp"

namespace ftune {
namespace {

enum Slot : std::uint8_t { kSum, kInLowRank, kGateUp, kOutLowRank };

}  // namespace

Mlp::Mlp(const MlpDescription& description, Builder& builder)
    : norm_(builder.add_norm(description.norm)),
      in_(description.in, builder),
      out_(description.out, builder),
      activation_(description.activation) {}

Saved Mlp::forward(Stream& stream, const Pass& pass) const {
  const Activations normed = in_.new_input(pass);
  const Tensor sum = ops::add_norm(stream.residual, stream.branch, norm_, normed.values());
  const auto [gate_up, in_low_rank] = in_.forward(normed, pass);
  const Activations gated = out_.new_input(pass);
  ops::gate(activation_, gate_up, gated.values());
  const auto [branch, out_low_rank] = out_.forward(gated, pass);
  stream = {sum, branch};
  return {sum, in_low_rank, gate_up, out_low_rank};
}

void Mlp::backward(const Saved& saved, const Activations& gradient, const Pass& pass) const {
  const Activations gate_up_gradient = in_.new_gradient(pass);
  const Tensor gated = ops::gate_backward(
      activation_, saved[kGateUp], out_.backward_input(gradient, pass), gate_up_gradient.values());
  out_.backward_weights(gradient, gated, saved[kOutLowRank], pass);

  const Tensor normed = ops::add_norm_backward(
      saved[kSum], norm_, in_.backward_input(gate_up_gradient, pass), gradient.values());
  in_.backward_weights(gate_up_gradient, normed, saved[kInLowRank], pass);
}

BlockFootprint Mlp::footprint() const {
  return {.saved = in_.inputs() + in_.margin() + in_.outputs() + out_.margin(),
          .working = in_.outputs() + in_.margin() + 3 * out_.inputs() + 4 * in_.inputs()};
}

}  // namespace ftune
