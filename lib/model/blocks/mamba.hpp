#pragma once

#include "model/blocks/recurrent.hpp"
#include "ops/mamba.hpp"

namespace ftune {

class Mamba final : public Recurrent {
 public:
  Mamba(const MambaDescription& description, Builder& builder);

  CacheShape cache_shape() const override {
    return {.state_elements = mixer_.shape.state_elements()};
  }
  bool can_be_captured() const override {
    return ops::has_kernels(mixer_.shape, mixer_.weights.norm.scalar_type());
  }

 private:
  Tensor mix(const Tensor& input, const Pass& pass, const Tensor& output,
             const ops::RecurrentStates& states) const override {
    return ops::mamba(input, mixer_, pass.batch, output, states);
  }
  void mix_backward(const Tensor& input, const Batch& batch, const Tensor& kept,
                    const ops::MixerGradients& gradients, const Tensor& output) const override {
    ops::mamba_backward(input, mixer_, batch, kept, gradients, output);
  }
  void step(const Tensor& input, const ops::RecurrentStates& states,
            const Tensor& output) const override {
    ops::mamba_step(input, mixer_, states, output);
  }

  ops::Mamba mixer_;
};

}  // namespace ftune
