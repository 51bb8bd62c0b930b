#include "model/blocks/router.hpp"

#include "model/blocks/balance_loss.hpp"
#include "ops/grouped.hpp"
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

Router::Router(const ExpertsDescription& description, Builder& builder)
    : routing_(description.routing),
      scorer_({description.router.module, routing_.experts, description.router.bias},
              description.norm.width, description.router.logit_scale, builder) {
  using enum Parameter::Role;
  const RouterDescription& router = description.router;
  if (router.choice_bias)
    choice_bias_ = builder.add_constant(*router.choice_bias, {routing_.experts});
  if (router.own_norm) {
    const Parameter weight = builder.add_loose(*router.own_norm, scale, {description.norm.width});
    own_norm_ = {weight.value, weight.gradient, description.norm.epsilon};
  }
  if (router.expert_scales)
    expert_scales_ = builder.add_loose(*router.expert_scales, scale, {routing_.experts});
}

Router::Choice Router::choose(const Inputs& inputs) const {
  Choice choice{inputs.normed};
  if (own_norm_.weight.defined()) {
    choice.input = scratch_like(inputs.normed);
    ops::add_norm(inputs.stream, {}, own_norm_, choice.input);
  }
  choice.logits = scorer_.logits(choice.input);
  choice.route = choice.unscaled = ops::route(choice.logits, choice_bias_, routing_);
  if (expert_scales_.value.defined())
    choice.route = ops::scaled_by_expert(choice.unscaled, expert_scales_.value);
  return choice;
}

void Router::backward(const Inputs& inputs, const Choice& choice, const Tensor& gate_gradients,
                      const Inputs& gradients, const Pass& pass) const {
  if (const Tensor& of_scales = expert_scales_.gradient; of_scales.defined()) {
    const Tensor of_logarithms = scratch_like(of_scales).zero_();
    ops::add_run_sums(of_logarithms.unsqueeze(1), choice.route.ends, gate_gradients);
    of_scales.add_(of_logarithms.div_(expert_scales_.value));
  }
  const Tensor by_score = pass.balance != nullptr ? pass.balance->gradients(pass.tile) : Tensor();
  const Tensor by_logit = ops::route_backward(choice.logits, choice.unscaled, gate_gradients,
                                              by_score, choice.input.scalar_type());
  if (!own_norm_.weight.defined()) {
    scorer_.backward(choice.input, by_logit, gradients.normed);
    return;
  }
  const Tensor input_gradient = scratch_like(choice.input).zero_();
  scorer_.backward(choice.input, by_logit, input_gradient);
  ops::add_norm_backward(inputs.stream, own_norm_, input_gradient, gradients.stream);
}

}  // namespace ftune
