#include "model/linear/scorer.hpp"

#include "ops/matmul.hpp"

namespace ftune {

Scorer::Scorer(const Projection& projection, std::int64_t inputs, double scale, Builder& builder)
    : scale_(scale) {
  const std::string& module = projection.module;
  const bool tuned = builder.tuning().tunes(module);
  weight_ = builder.add({module + ".weight", Parameter::Role::matrix, tuned,
                         builder.empty({projection.outputs, inputs})});
  if (projection.bias) {
    bias_ = builder.add(
        {module + ".bias", Parameter::Role::bias, tuned, builder.empty({projection.outputs})});
  }
}

Tensor Scorer::logits(const Tensor& input) const {
  Tensor logits =
      scratch({input.size(0), weight_.value.size(0)}, input.options().dtype(at::kFloat));
  ops::matmul(logits, input, weight_.value.t(), {.scale = scale_});
  if (bias_.value.defined()) logits.add_(bias_.value);
  return logits;
}

void Scorer::backward(const Tensor& input, const Tensor& by_logit,
                      const Tensor& input_gradient) const {
  const ops::Blend added{.scale = scale_, .keep = 1};
  ops::matmul(input_gradient, by_logit, weight_.value, added);
  if (weight_.gradient.defined()) ops::matmul(weight_.gradient, by_logit.t(), input, added);
  if (bias_.gradient.defined()) bias_.gradient.add_(by_logit.sum(0, /*keepdim=*/false, at::kFloat));
}

}  // namespace ftune
