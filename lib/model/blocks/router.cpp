#include "model/blocks/router.hpp"

#include "model/blocks/balance_loss.hpp"
#include "ops/grouped.hpp"

namespace ftune {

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
  if (by_score.defined() && pass.gradient_scale.defined()) by_score.mul_(pass.gradient_scale);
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
