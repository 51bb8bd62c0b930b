#include "model/blocks/experts.hpp"

#include <utility>

#include "model/blocks/balance_loss.hpp"
#include "ops/matmul.hpp"

namespace ftune {
namespace {

using ops::Weighted;

// The last three have a row for each copy of a token.
enum Slot : std::uint8_t {
  kInput,
  kLatentSums,
  kSharedProjected,
  kProjected,
  kInLowRank,
  kOutLowRank,
  kSlots
};

ExpertMlps::Kept kept_in(const Saved& saved) {
  return {saved[kProjected], saved[kInLowRank], saved[kOutLowRank]};
}

Parameter add_router(const ExpertsDescription& description, Builder& builder) {
  return builder.add(
      {.name = description.router + ".weight",
       .tuned = builder.tuning().tunes(description.router),
       .value = builder.empty({description.routing.experts, description.norm.width})});
}

// A Linear on plain tensors, at the price of a copy, which is little beside the experts' work.
void apply(const Linear& linear, const Tensor& input, const Tensor& output, const Pass& pass) {
  const Activations with_margin = linear.new_input(pass);
  with_margin.values().copy_(input);
  linear.forward(linear.fetch(pass), with_margin, output, {}, pass);
}

Tensor backward_through(const Linear& linear, const Tensor& input, const Tensor& gradient,
                        const Pass& pass) {
  const Tensor low_rank = linear.new_low_rank(pass);
  if (low_rank.defined()) {
    const Activations with_margin = linear.new_input(pass);
    with_margin.values().copy_(input);
    linear.recompute(with_margin, low_rank, pass);
  }
  const Activations with_margin = linear.new_gradient(pass);
  with_margin.values().copy_(gradient);
  Tensor input_gradient = linear.backward_input(linear.fetch(pass), with_margin, low_rank, pass);
  linear.backward_weights(with_margin, input, pass);
  return input_gradient;
}

}  // namespace

Experts::Experts(const ExpertsDescription& description, Builder& builder)
    : norm_(builder.add_norm(description.norm)),
      routing_(description.routing),
      router_(add_router(description, builder)),
      mlps_(std::make_shared<ExpertMlps>(description, builder)),
      send_(builder.add_service({routing_.experts, routing_.chosen, mlps_->width(),
                                 [mlps = mlps_](const DispatchBuffer& dispatched) {
                                   dispatched.is_backward() ? mlps->backward(dispatched, {})
                                                            : mlps->forward(dispatched, {});
                                 }})),
      activation_(description.activation) {
  if (description.choice_bias)
    choice_bias_ = builder.add_constant(*description.choice_bias, {routing_.experts});
  if (description.latent) latent_.emplace(*description.latent, builder);
  if (description.shared) shared_.emplace(*description.shared, builder);
}

// Room for what a backward pass over the rows of `pass` reads.
Saved Experts::new_saved(const Tensor& input, const Pass& pass, bool for_experts) const {
  const auto [projected, in_low_rank, out_low_rank] =
      for_experts ? mlps_->new_kept(pass.tile.rows * routing_.chosen) : ExpertMlps::Kept();
  return {input,
          latent_ ? latent_->in.new_output(pass) : Tensor(),
          shared_ ? shared_->in.new_output(pass) : Tensor(),
          projected,
          in_low_rank,
          out_low_rank};
}

Saved Experts::rows_of(Saved saved, Tile tile) const {
  const Tile copies{tile.first * routing_.chosen, tile.rows * routing_.chosen};
  for (std::size_t slot = 0; slot < saved.size(); ++slot)
    saved[slot] = (slot < kProjected ? tile : copies).of(saved[slot]);
  return saved;
}

Experts::Routed Experts::route(const Tensor& normed, const Pass& pass) const {
  const Tensor logits =
      scratch({normed.size(0), routing_.experts}, normed.options().dtype(at::kFloat));
  ops::matmul(logits, normed, router_.value.t());
  Routed routed{logits, ops::route(logits, choice_bias_, routing_),
                latent_ ? latent_->in.new_output(pass) : normed};
  if (latent_) apply(latent_->in, normed, routed.input, pass);
  return routed;
}

void Experts::run_experts(const Routed& routed, const Saved& own, const Tensor& sums) const {
  const DispatchBuffer dispatched{routed.route.ends,
                                  ops::spread(routed.input, routed.route, Weighted::no)};
  send_ ? send_(dispatched) : mlps_->forward(dispatched, kept_in(own));
  ops::combine(dispatched.rows, routed.route, Weighted::yes, sums);
}

void Experts::add_shared(const Tensor& normed, const Saved& own, const Tensor& output,
                         const Pass& pass) const {
  const auto& [in, out] = shared_.value();
  apply(in, normed, own[kSharedProjected], pass);
  const Activations activated = out.new_input(pass);
  ops::gate(activation_, own[kSharedProjected], activated.values());
  const Tensor shared = out.new_output(pass);
  out.forward(out.fetch(pass), activated, shared, {}, pass);
  output.add_(shared);
  pass.show("shared expert", output);
}

Saved Experts::forward(Stream& stream, const Pass& whole) const {
  const Tensor all_normed = scratch_like(stream.residual);
  stream = {ops::add_norm(stream.residual, stream.branch, norm_, all_normed)};
  whole.show("norm", all_normed);
  stream.branch = scratch_like(all_normed);
  // Experts on other ranks keep nothing, since nobody knows beforehand how many rows they get.
  Saved saved = whole.keeps_all ? new_saved(stream.residual, whole, /*for_experts=*/!send_)
                                : Saved{stream.residual};

  for_each_tile(whole.tile.rows, whole.tile_rows, [&](Tile tile) {
    const Pass pass = whole.on(tile);
    const Saved own =
        pass.keeps_all ? rows_of(saved, tile) : new_saved({}, pass, /*for_experts=*/false);
    const Tensor normed = tile.of(all_normed);
    const Tensor output = tile.of(stream.branch);
    const Routed routed = route(normed, pass);
    pass.show("router", routed.logits);
    if (pass.balance != nullptr && !pass.repeats) pass.balance->count(routed.route, tile);

    run_experts(routed, own, latent_ ? own[kLatentSums] : output);
    if (latent_) apply(latent_->out, own[kLatentSums], output, pass);
    pass.show("experts", output);
    if (shared_) add_shared(normed, own, output, pass);
  });
  return saved;
}

Tensor Experts::backward_routed(const Tensor& normed, const Saved& own, bool kept_all,
                                Tensor gradient, const Pass& pass) const {
  const Routed routed = route(normed, pass);
  const ops::Route& taken = routed.route;
  if (latent_) {
    if (!kept_all) run_experts(routed, own, own[kLatentSums]);
    gradient = backward_through(latent_->out, own[kLatentSums], gradient, pass);
  }
  const DispatchBuffer dispatched{
      .ends = taken.ends,
      .rows = ops::spread(routed.input, taken, Weighted::no),
      .gradient = ops::spread(gradient, taken, Weighted::yes),
      .gate_gradients = scratch({taken.rows.numel(), 1}, taken.weights.options())};
  send_ ? send_(dispatched) : mlps_->backward(dispatched, kept_in(own));
  gradient = scratch_like(routed.input);
  ops::combine(dispatched.gradient, taken, Weighted::no, gradient);
  if (latent_) gradient = backward_through(latent_->in, normed, gradient, pass);
  pass.show("experts", gradient);

  const Tensor by_score = pass.balance != nullptr ? pass.balance->gradients(pass.tile) : Tensor();
  const Tensor by_logit = ops::route_backward(routed.logits, taken, dispatched.gate_gradients,
                                              by_score, normed.scalar_type());
  ops::matmul(gradient, by_logit, router_.value, {.keep = 1});
  if (router_.gradient.defined()) ops::matmul(router_.gradient, by_logit.t(), normed, {.keep = 1});
  pass.show("router", gradient);
  return gradient;
}

Tensor Experts::backward_shared(const Tensor& normed, const Saved& own, const Tensor& gradient,
                                const Pass& pass) const {
  const auto& [in, out] = shared_.value();
  const Tensor& projected = own[kSharedProjected];
  const Tensor activated = scratch({pass.tile.rows, out.inputs()}, projected.options());
  ops::gate(activation_, projected, activated);
  const Tensor projected_gradient = scratch_like(projected);
  ops::gate_backward(activation_, projected, backward_through(out, activated, gradient, pass),
                     projected_gradient, activated);
  return backward_through(in, normed, projected_gradient, pass);
}

void Experts::backward(Saved saved, const Gradients& gradients, const Pass& whole) const {
  const bool kept_all = saved.size() == kSlots;
  for_each_tile(whole.tile.rows, whole.tile_rows, [&](Tile tile) {
    const Pass pass = whole.on(tile);
    const Saved own = kept_all ? rows_of(saved, tile)
                               : new_saved(tile.of(saved[kInput]), pass, /*for_experts=*/false);
    const Tensor normed = scratch_like(own[kInput]);
    ops::add_norm(own[kInput], {}, norm_, normed);

    const Tensor gradient = tile.of(gradients.branch.values());
    const Tensor normed_gradient = backward_routed(normed, own, kept_all, gradient, pass);
    if (shared_) {
      if (!kept_all) apply(shared_->in, normed, own[kSharedProjected], pass);
      normed_gradient.add_(backward_shared(normed, own, gradient, pass));
      pass.show("shared expert", normed_gradient);
    }
    ops::add_norm_backward(own[kInput], norm_, normed_gradient, tile.of(gradients.stream));
    pass.show("norm", tile.of(gradients.stream));
  });
}

}  // namespace ftune
