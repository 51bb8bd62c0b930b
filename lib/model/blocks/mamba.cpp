#include "model/blocks/mamba.hpp"

namespace ftune {

Mamba::Mamba(const MambaDescription& description, Builder& builder)
    : Recurrent(description, builder), mixer_{description.shape} {
  using enum Parameter::Role;
  using Weights = ops::MambaWeights;
  const auto add = [&](Tensor Weights::* which, const char* name, Parameter::Role role,
                       at::IntArrayRef shape) {
    const Parameter added = builder.add_loose(description.module + name, role, shape);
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

}  // namespace ftune
