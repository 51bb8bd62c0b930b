#pragma once

#include "model/blocks/recurrent.hpp"
#include "ops/short_convolution.hpp"

namespace ftune {

class ShortConvolution final : public Recurrent {
 public:
  ShortConvolution(const ShortConvolutionDescription& description, Builder& builder)
      : Recurrent(description, builder) {
    using enum Parameter::Role;
    const std::string module = description.module + ".conv";
    const std::int64_t width = description.norm.width;
    const Parameter filter =
        builder.add_loose(module + ".weight", matrix, {width, 1, description.taps});
    const Parameter biases =
        description.filter_bias ? builder.add_loose(module + ".bias", bias, {width}) : Parameter();
    mixer_ = {filter.value, biases.value, filter.gradient, biases.gradient};
  }

  CacheShape cache_shape() const override { return {.state_elements = mixer_.state_elements()}; }
  bool can_be_captured() const override { return mixer_.has_kernels(); }

 private:
  Tensor mix(const Tensor& input, const Pass& pass, const Tensor& output,
             const ops::RecurrentStates& states) const override {
    ops::short_convolution(input, mixer_, pass.batch, output, states);
    return {};
  }
  void mix_backward(const Tensor& input, const Batch& batch, const Tensor& /*kept*/,
                    const ops::MixerGradients& gradients, const Tensor& output) const override {
    ops::short_convolution_backward(input, mixer_, batch, gradients, output);
  }
  void step(const Tensor& input, const ops::RecurrentStates& states,
            const Tensor& output) const override {
    ops::short_convolution_step(input, mixer_, states, output);
  }

  ops::ShortConvolution mixer_;
};

}  // namespace ftune
