#pragma once

#include "model/blocks/recurrent.hpp"
#include "ops/delta_net.hpp"

namespace ftune {

class DeltaNet final : public Recurrent {
 public:
  DeltaNet(const DeltaNetDescription& description, Builder& builder);

  CacheShape cache_shape() const override {
    return {.state_elements = mixer_.shape.state_elements()};
  }
  bool can_be_captured() const override {
    return ops::has_kernels(mixer_.shape, mixer_.weights.norm.scalar_type());
  }

 private:
  Tensor mix(const Tensor& input, const Pass& pass, const Tensor& output,
             const ops::RecurrentStates& states) const override {
    return ops::delta_net(input, mixer_, pass.batch, output, states, pass.keeps_all);
  }
  void mix_backward(const Tensor& input, const Batch& batch, const Tensor& kept,
                    const ops::MixerGradients& gradients, const Tensor& output) const override {
    ops::delta_net_backward(input, mixer_, batch, gradients, output, kept);
  }
  void step(const Tensor& input, const ops::RecurrentStates& states,
            const Tensor& output) const override {
    ops::delta_net_step(input, mixer_, states, output);
  }

  ops::DeltaNet mixer_;
};

}  // namespace ftune
