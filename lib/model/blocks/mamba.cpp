#include "model/blocks/mamba.hpp"

#include <optional>
#include <string>
#include <utility>

namespace ftune {
namespace {

enum Slot : std::uint8_t { kInput, kProjected, kInLowRank, kScanned, kSlots };

}  // namespace

Mamba::Mamba(const MambaDescription& description, Builder& builder)
    : norm_(builder.add_norm(description.norm)),
      in_(description.in, builder),
      out_(description.out, builder),
      out_learns_(builder.tuning().tunes(description.out.parts.front().module)),
      mixer_{description.shape} {
  using enum Parameter::Role;
  using Weights = ops::MambaWeights;
  const auto add = [&](Tensor Weights::* which, const char* name, Parameter::Role role,
                       at::IntArrayRef shape) {
    const Parameter added = builder.add({.name = description.module + name,
                                         .role = role,
                                         .tuned = !builder.tuning().lora,
                                         .value = builder.empty(shape),
                                         .stands_alone = false});
    mixer_.weights.*which = added.value;
    mixer_.gradients.*which = added.gradient;
  };
  const ops::MambaShape& shape = description.shape;
  add(&Weights::filter, ".conv1d.weight", matrix, {shape.channels(), 1, shape.taps});
  if (description.filter_bias) add(&Weights::filter_bias, ".conv1d.bias", bias, {shape.channels()});
  add(&Weights::dt_bias, ".dt_bias", bias, {shape.heads});
  add(&Weights::a_log, ".A_log", matrix, {shape.heads});
  add(&Weights::skip, ".D", matrix, {shape.heads});
  const ops::Norm inner = builder.add_norm({description.module + ".norm", shape.outputs()});
  mixer_.weights.norm = inner.weight;
  mixer_.gradients.norm = inner.weight_gradient;
}

bool Mamba::can_be_captured() const {
  return ops::has_kernels(mixer_.shape, mixer_.weights.norm.scalar_type());
}

// Fills all slots but the last.
Saved Mamba::project(Stream& stream, const Pass& pass) const {
  const Activations normed = in_.new_input(pass);
  stream = {ops::add_norm(stream.residual, stream.branch, norm_, normed.values())};
  pass.show("norm", normed.values());
  Saved saved{stream.residual, in_.new_output(pass), in_.new_low_rank(pass), {}};
  in_.forward(in_.fetch(pass), normed, saved[kProjected], saved[kInLowRank], pass);
  pass.show("input projection", saved[kProjected]);
  return saved;
}

// Returns the last.
Tensor Mamba::mix(const Tensor& projected, const Tensor& mixed, const Pass& pass) const {
  if (pass.cache == nullptr) return ops::mamba(projected, mixer_, pass.batch, mixed);
  const ops::RecurrentStates states{pass.cache->states[pass.block], pass.cache->slots};
  if (pass.decodes()) {
    ops::mamba_step(projected, mixer_, states, mixed);
  } else {
    ops::mamba(projected, mixer_, pass.batch, mixed, states);
  }
  return {};
}

Saved Mamba::forward(Stream& stream, const Pass& pass) const {
  Saved saved = project(stream, pass);
  const Activations mixed = out_.new_input(pass);
  saved[kScanned] = mix(saved[kProjected], mixed.values(), pass);
  pass.show("scan", mixed.values());
  if (!pass.keeps_all) saved.resize(kProjected);

  stream.branch = out_.new_output(pass);
  out_.forward(out_.fetch(pass), mixed, stream.branch, {}, pass);
  pass.show("output projection", stream.branch);
  return saved;
}

void Mamba::backward(Saved saved, const Gradients& gradients, const Pass& pass) const {
  if (saved.size() < kSlots) {
    Stream input{saved[kInput]};
    saved = project(input, pass);
  }
  const Activations projected_gradient = in_.new_gradient(pass);
  {
    const Tensor mixed_gradient = out_.backward_input(out_.fetch(pass), gradients.branch, {}, pass);
    pass.show("output projection", mixed_gradient);
    const Tensor mixed = out_learns_ ? scratch_like(mixed_gradient) : Tensor();
    ops::mamba_backward(std::exchange(saved[kProjected], {}), mixer_, pass.batch,
                        std::exchange(saved[kScanned], {}),
                        {mixed_gradient, projected_gradient.values()}, mixed);
    pass.show("scan", projected_gradient.values());
    if (out_learns_) out_.backward_weights(gradients.branch, mixed, pass);
  }

  const Tensor normed_gradient =
      in_.backward_input(in_.fetch(pass), projected_gradient, saved[kInLowRank], pass);
  pass.show("input projection", normed_gradient);
  const Tensor normed =
      ops::add_norm_backward(saved[kInput], norm_, normed_gradient, gradients.stream);
  pass.show("norm", gradients.stream);
  in_.backward_weights(projected_gradient, normed, pass);
}

}  // namespace ftune
