// The steps that take each row by itself: norms, activations, and Gemma 4's constants.
#include <cmath>

#include "model/vision/steps/kinds.hpp"
#include "ops/elementwise.hpp"
#include "ops/gate.hpp"
#include "ops/layer_norm.hpp"

namespace ftune::vision {
namespace {

using Role = Parameter::Role;

class LayerNormStep final : public Step {
 public:
  LayerNormStep(const LayerNorm& norm, Builder& builder)
      : norm_{add_weight(norm.module, "weight", Role::norm, {norm.width}, builder),
              add_weight(norm.module, "bias", Role::bias, {norm.width}, builder), norm.epsilon} {}

  Tensor forward(const Tensor& input, const Trip& /*trip*/) const override {
    Tensor output = scratch_like(input);
    ops::add_layer_norm(input, {}, norm_, output);
    return output;
  }
  Tensor backward(const Tensor& input, const Tensor& gradient,
                  const Trip& /*trip*/) const override {
    Tensor sum = scratch_like(input).zero_();
    ops::add_layer_norm_backward(input, norm_, gradient, sum);
    return sum;
  }

 private:
  ops::LayerNorm norm_;
};

class RmsNormStep final : public Step {
 public:
  RmsNormStep(const NormDescription& norm, Builder& builder) : norm_(builder.add_norm(norm)) {}

  Tensor forward(const Tensor& input, const Trip& /*trip*/) const override {
    Tensor output = scratch_like(input);
    ops::add_norm(by_head(input), {}, norm_, by_head(output));
    return output;
  }
  Tensor backward(const Tensor& input, const Tensor& gradient,
                  const Trip& /*trip*/) const override {
    Tensor sum = scratch_like(input).zero_();
    ops::add_norm_backward(by_head(input), norm_, by_head(gradient), by_head(sum));
    return sum;
  }

 private:
  Tensor by_head(const Tensor& matrix) const { return matrix.view({-1, norm_.weight.size(0)}); }

  ops::Norm norm_;
};

class GeluStep final : public Step {
 public:
  explicit GeluStep(const Gelu& gelu) : tanh_(gelu.tanh) {}

  Tensor forward(const Tensor& input, const Trip& /*trip*/) const override {
    Tensor output = scratch_like(input);
    ops::gelu(input, tanh_, output);
    return output;
  }
  Tensor backward(const Tensor& input, const Tensor& gradient,
                  const Trip& /*trip*/) const override {
    Tensor input_gradient = scratch_like(input);
    ops::gelu_backward(input, tanh_, gradient, input_gradient);
    return input_gradient;
  }

 private:
  bool tanh_;
};

class GatedGeluStep final : public Step {
 public:
  Tensor forward(const Tensor& input, const Trip& /*trip*/) const override {
    Tensor output = new_rows(input, outputs(input.size(1)));
    ops::gate(ops::Activation::gelu_tanh, input, output);
    return output;
  }
  Tensor backward(const Tensor& input, const Tensor& gradient,
                  const Trip& /*trip*/) const override {
    Tensor input_gradient = scratch_like(input);
    ops::gate_backward(ops::Activation::gelu_tanh, input, gradient, input_gradient, {});
    return input_gradient;
  }
  std::int64_t outputs(std::int64_t inputs) const override { return inputs / 2; }
};

class ClampStep final : public Step {
 public:
  ClampStep(const Clamp& clamp, Builder& builder)
      : bounds_{builder.add_scalar(clamp.prefix + "_min", -INFINITY),
                builder.add_scalar(clamp.prefix + "_max", INFINITY)} {}

  Tensor forward(const Tensor& input, const Trip& /*trip*/) const override {
    Tensor output = scratch_like(input);
    ops::clamp(input, bounds_, output);
    return output;
  }
  Tensor backward(const Tensor& input, const Tensor& gradient,
                  const Trip& /*trip*/) const override {
    Tensor input_gradient = scratch_like(input);
    ops::clamp_backward(input, bounds_, gradient, input_gradient);
    return input_gradient;
  }

 private:
  ops::Bounds bounds_;
};

class StandardizeStep final : public Step {
 public:
  StandardizeStep(const Standardize& described, Builder& builder)
      : constants_{described.factor, builder.add_constant(described.bias, {described.width}),
                   builder.add_constant(described.scale, {described.width}, /*neutral=*/1)} {}

  Tensor forward(const Tensor& input, const Trip& /*trip*/) const override {
    Tensor output = scratch_like(input);
    ops::standardize(input, constants_, output);
    return output;
  }
  Tensor backward(const Tensor& input, const Tensor& gradient,
                  const Trip& /*trip*/) const override {
    Tensor input_gradient = scratch_like(input);
    ops::standardize_backward(constants_, gradient, input_gradient);
    return input_gradient;
  }

 private:
  ops::Standardization constants_;
};

}  // namespace

StepPointer step_for(const LayerNorm& norm, Builder& builder) {
  return std::make_unique<LayerNormStep>(norm, builder);
}

StepPointer step_for(const NormDescription& norm, Builder& builder) {
  return std::make_unique<RmsNormStep>(norm, builder);
}

StepPointer step_for(const Gelu& gelu, Builder& /*builder*/) {
  return std::make_unique<GeluStep>(gelu);
}

StepPointer step_for(const GatedGelu& /*gelu*/, Builder& /*builder*/) {
  return std::make_unique<GatedGeluStep>();
}

StepPointer step_for(const Clamp& clamp, Builder& builder) {
  return std::make_unique<ClampStep>(clamp, builder);
}

StepPointer step_for(const Standardize& standardize, Builder& builder) {
  return std::make_unique<StandardizeStep>(standardize, builder);
}

}  // namespace ftune::vision
