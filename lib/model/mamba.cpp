#include "model/mamba.hpp"

#include <string>
#include <utility>

namespace ftune {

Mamba::Mamba(const MambaDescription& description, Builder& builder)
    : norm_(builder.add_norm(description.norm)),
      in_(description.in, builder),
      out_(description.out, builder),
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
  add(&Weights::step_bias, ".dt_bias", bias, {shape.heads});
  add(&Weights::log_rate, ".A_log", matrix, {shape.heads});
  add(&Weights::skip, ".D", matrix, {shape.heads});
  const ops::Norm inner = builder.add_norm({description.module + ".norm", shape.outputs()});
  mixer_.weights.norm = inner.weight;
  mixer_.gradients.norm = inner.weight_gradient;
}

Mamba::Trace Mamba::trace(Stream& stream, const Pass& pass) const {
  const Tensor normed = scratch_like(stream.residual);
  stream = {ops::add_norm(stream.residual, stream.branch, norm_, normed)};
  pass.show("norm", normed);
  Linear::Trace in = in_.apply(normed, pass);
  pass.show("input projection", in.output);

  const Tensor mixed = scratch({pass.tile.rows, out_.inputs()}, normed.options());
  const ops::Memories memories =
      pass.cache != nullptr ? ops::Memories{pass.cache->memories[pass.block], pass.cache->slots}
                            : ops::Memories();
  if (pass.decodes()) {
    ops::mamba_step(in.output, mixer_, memories, mixed);
  } else {
    ops::mamba(in.output, mixer_, pass.batch, mixed, memories);
  }
  pass.show("scan", mixed);
  return {std::move(in), out_.apply(mixed, pass)};
}

Saved Mamba::forward(Stream& stream, const Pass& pass) const {
  const Tensor branch = trace(stream, pass).out.output;
  stream.branch = branch;
  pass.show("output projection", branch);
  return {stream.residual};
}

void Mamba::backward(Saved saved, const Gradients& gradients, const Pass& pass) const {
  Stream input{saved.front()};
  const Trace traced = trace(input, pass);
  Tensor gradient = out_.pull_back(traced.out, gradients.branch.values(), pass);
  pass.show("output projection", gradient);
  gradient = ops::mamba_backward(traced.in.output, mixer_, pass.batch, gradient);
  pass.show("scan", gradient);
  gradient = in_.pull_back(traced.in, gradient, pass);
  pass.show("input projection", gradient);
  ops::add_norm_backward(input.residual, norm_, gradient, gradients.stream);
  pass.show("norm", gradients.stream);
}

}  // namespace ftune
