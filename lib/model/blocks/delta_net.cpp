#include "model/blocks/delta_net.hpp"

namespace ftune {

DeltaNet::DeltaNet(const DeltaNetDescription& description, Builder& builder)
    : Recurrent(description, builder) {
  using enum Parameter::Role;
  const ops::DeltaShape& shape = description.shape;
  const std::string& module = description.module;
  const Parameter filter =
      builder.add_loose(module + ".conv1d.weight", matrix, {shape.channels(), 1, shape.taps});
  const Parameter dt_bias = builder.add_loose(module + ".dt_bias", bias, {shape.value_heads});
  const Parameter a_log = builder.add_loose(module + ".A_log", matrix, {shape.value_heads});
  const ops::Norm inner = builder.add_norm({module + ".norm", shape.value_size});
  mixer_ = {
      .shape = shape,
      .weights = {filter.value, dt_bias.value, a_log.value, inner.weight},
      .gradients = {filter.gradient, dt_bias.gradient, a_log.gradient, inner.weight_gradient}};
}

}  // namespace ftune
