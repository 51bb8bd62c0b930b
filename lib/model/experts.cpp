#include "model/experts.hpp"

#include <string>
#include <utility>

#include "model/balance.hpp"
#include "ops/gate.hpp"
#include "ops/rows.hpp"

namespace ftune {
namespace {

// PEFT wraps the experts' module once for each projection that it adapts, the first innermost.
std::string adapter_of(const ExpertProjection& projection, bool wrapped_again) {
  return projection.module.substr(0, projection.module.rfind('.')) +
         (wrapped_again ? ".base_layer" : "");
}

Parameter add_router(const ExpertsDescription& description, Builder& builder) {
  return builder.add(
      {.name = description.router + ".weight",
       .tuned = builder.tuning().tunes(description.router),
       .value = builder.empty({description.routing.experts, description.norm.width})});
}

}  // namespace

struct Experts::Trace {
  Tensor logits;
  ops::Route route;
  std::optional<Linear::Trace> into_latent;
  ExpertLinear::Trace in;
  ExpertLinear::Trace out;
  std::optional<Linear::Trace> from_latent;
  std::optional<Linear::Trace> shared_in;
  std::optional<Linear::Trace> shared_out;
  Tensor output;
};

Experts::Experts(const ExpertsDescription& description, Builder& builder)
    : norm_(builder.add_norm(description.norm)),
      routing_(description.routing),
      router_(add_router(description, builder)),
      in_(description.in, routing_.experts,
          adapter_of(description.in, builder.tuning().adapts(description.out.module)), builder),
      out_(description.out, routing_.experts, adapter_of(description.out, false), builder),
      activation_(description.activation) {
  if (description.choice_bias)
    choice_bias_ = builder.add_constant(*description.choice_bias, {routing_.experts});
  if (description.latent) latent_.emplace(*description.latent, builder);
  if (description.shared) shared_.emplace(*description.shared, builder);
}

Tensor Experts::activate(const Tensor& projected) const {
  Tensor activated =
      scratch({projected.size(0), projected.size(1) / ops::inputs_for_each(activation_)},
              projected.options());
  ops::gate(activation_, projected, activated);
  return activated;
}

Tensor Experts::activate_backward(const Tensor& projected, const Tensor& gradient) const {
  Tensor projected_gradient = scratch_like(projected);
  ops::gate_backward(activation_, projected, gradient, projected_gradient, scratch_like(gradient));
  return projected_gradient;
}

Experts::Trace Experts::trace(const Tensor& normed, const Pass& pass) const {
  Trace traced;
  traced.logits = scratch({normed.size(0), routing_.experts}, normed.options().dtype(at::kFloat));
  ops::matmul(traced.logits, normed, router_.value.t());
  pass.show("router", traced.logits);
  const ops::Route& route = traced.route = ops::route(traced.logits, choice_bias_, routing_);

  const Tensor input =
      latent_ ? traced.into_latent.emplace(latent_->in.apply(normed, pass)).output : normed;
  traced.in = in_.apply(ops::gather_rows(input, route.tokens), route);
  traced.out = out_.apply(activate(traced.in.output), route);
  traced.output = ops::combine(traced.out.output, route);
  if (latent_)
    traced.output = traced.from_latent.emplace(latent_->out.apply(traced.output, pass)).output;
  pass.show("experts", traced.output);

  if (shared_) {
    const Tensor projected = traced.shared_in.emplace(shared_->in.apply(normed, pass)).output;
    traced.output.add_(
        traced.shared_out.emplace(shared_->out.apply(activate(projected), pass)).output);
    pass.show("shared expert", traced.output);
  }
  return traced;
}

Saved Experts::forward(Stream& stream, const Pass& whole) const {
  const Tensor normed = scratch_like(stream.residual);
  stream = {ops::add_norm(stream.residual, stream.branch, norm_, normed)};
  whole.show("norm", normed);
  stream.branch = scratch_like(normed);
  for_each_tile(whole.tile.rows, whole.tile_rows, [&](Tile tile) {
    const Trace traced = trace(tile.of(normed), whole.on(tile));
    tile.of(stream.branch).copy_(traced.output);
    if (whole.balance != nullptr && !whole.repeats) whole.balance->count(traced.route, tile);
  });
  return {stream.residual};
}

Tensor Experts::pull_back_routed(const Trace& traced, const Tensor& normed, Tensor gradient,
                                 const Pass& pass) const {
  const ops::Route& route = traced.route;
  if (latent_) gradient = latent_->out.pull_back(traced.from_latent.value(), gradient, pass);
  const Tensor input_gradient = scratch_like(gradient).zero_();
  auto [rows, weights] = ops::combine_backward(traced.out.output, route, gradient);
  rows = out_.pull_back(traced.out, rows, route);
  rows = activate_backward(traced.in.output, rows);
  rows = in_.pull_back(traced.in, rows, route);
  ops::add_rows(input_gradient, route.tokens, rows);
  Tensor normed_gradient =
      latent_ ? latent_->in.pull_back(traced.into_latent.value(), input_gradient, pass)
              : input_gradient;
  pass.show("experts", normed_gradient);

  const Tensor by_score = pass.balance != nullptr ? pass.balance->slopes(pass.tile) : Tensor();
  const Tensor by_logit =
      ops::route_backward(traced.logits, routing_, route, weights, by_score, normed.scalar_type());
  ops::matmul(normed_gradient, by_logit, router_.value, {.keep = 1});
  if (router_.gradient.defined()) ops::matmul(router_.gradient, by_logit.t(), normed, {.keep = 1});
  pass.show("router", normed_gradient);
  return normed_gradient;
}

Tensor Experts::pull_back_shared(const Trace& traced, const Tensor& gradient,
                                 const Pass& pass) const {
  const auto& [in, out] = shared_.value();
  const Tensor activated = out.pull_back(traced.shared_out.value(), gradient, pass);
  const Linear::Trace& first = traced.shared_in.value();
  return in.pull_back(first, activate_backward(first.output, activated), pass);
}

void Experts::backward(Saved saved, const Gradients& gradients, const Pass& whole) const {
  for_each_tile(whole.tile.rows, whole.tile_rows, [&](Tile tile) {
    const Pass pass = whole.on(tile);
    const Tensor input = tile.of(saved.front());
    const Tensor normed = scratch_like(input);
    ops::add_norm(input, {}, norm_, normed);
    const Trace traced = trace(normed, pass);

    const Tensor gradient = tile.of(gradients.branch.values());
    const Tensor normed_gradient = pull_back_routed(traced, normed, gradient, pass);
    if (shared_) normed_gradient.add_(pull_back_shared(traced, gradient, pass));
    ops::add_norm_backward(input, norm_, normed_gradient, tile.of(gradients.stream));
    pass.show("norm", tile.of(gradients.stream));
  });
}

}  // namespace ftune
