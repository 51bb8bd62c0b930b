// The steps that multiply by a matrix of weights.
#include "model/linear/linear.hpp"
#include "model/vision/steps/kinds.hpp"
#include "ops/matmul.hpp"

namespace ftune::vision {
namespace {

using Role = Parameter::Role;

class LinearStep final : public Step {
 public:
  LinearStep(const LinearDescription& described, Builder& builder) : linear_(described, builder) {}

  Tensor forward(const Tensor& input, const Trip& trip) const override {
    return forward_onto(input, {}, trip);
  }
  Tensor forward_onto(const Tensor& input, const Tensor& addend, const Trip& trip) const override {
    return linear_.apply_onto(input, addend, trip.pass_of(input));
  }
  Tensor forward_gelu(const Tensor& input, const Trip& trip) const override {
    return linear_.apply_gelu(input, trip.pass_of(input));
  }
  Tensor backward(const Tensor& input, const Tensor& gradient, const Trip& trip) const override {
    return linear_.apply_backward(input, gradient, trip.pass_of(input));
  }
  std::int64_t outputs(std::int64_t /*inputs*/) const override { return linear_.outputs(); }

 private:
  Linear linear_;
};

class ProductStep final : public Step {
 public:
  ProductStep(const Product& product, Builder& builder)
      : weight_(add_weight(product.module, product.weight, Role::matrix, product.shape, builder)),
        transposed_(product.transposed) {
    if (product.bias) bias_ = add_weight(product.module, "bias", Role::bias, {outputs(0)}, builder);
  }

  // A view at a time, since patches may be too oddly wide for what `biased_matmul` promises.
  Tensor forward(const Tensor& input, const Trip& trip) const override {
    Tensor output = new_rows(input, outputs(0));
    for (std::size_t view = 0; view < trip.views.size(); ++view) {
      ops::biased_matmul(trip.rows_of(view, output), trip.rows_of(view, input), matrix().t(),
                         bias_.value);
    }
    return output;
  }
  Tensor backward(const Tensor& input, const Tensor& gradient,
                  const Trip& /*trip*/) const override {
    if (const Tensor& sum = weight_.gradient; sum.defined()) {
      ops::matmul(sum.flatten(1), (transposed_ ? input : gradient).t(),
                  transposed_ ? gradient : input, {.keep = 1});
    }
    if (bias_.gradient.defined())
      bias_.gradient.add_(gradient.sum(0, /*keepdim=*/false, at::kFloat));
    Tensor input_gradient = scratch_like(input);
    ops::matmul(input_gradient, gradient, matrix());
    return input_gradient;
  }
  std::int64_t outputs(std::int64_t /*inputs*/) const override { return matrix().size(0); }

 private:
  // [outputs, inputs]
  Tensor matrix() const { return transposed_ ? weight_.value.t() : weight_.value.flatten(1); }

  Parameter weight_;
  Parameter bias_;
  bool transposed_;
};

}  // namespace

StepPointer step_for(const LinearDescription& linear, Builder& builder) {
  return std::make_unique<LinearStep>(linear, builder);
}

StepPointer step_for(const Product& product, Builder& builder) {
  return std::make_unique<ProductStep>(product, builder);
}

}  // namespace ftune::vision
