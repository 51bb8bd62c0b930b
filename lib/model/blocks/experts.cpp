#include "model/blocks/experts.hpp"

#include <utility>

#include "model/blocks/balance_loss.hpp"
#include "support/error.hpp"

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

}  // namespace

Experts::Experts(const ExpertsDescription& description, Builder& builder)
    : norm_(builder.add_norm(description.norm)),
      routing_(description.routing),
      router_(description, builder),
      mlps_(std::make_shared<ExpertMlps>(description, builder)),
      send_(builder.add_service({routing_.experts, routing_.chosen, mlps_->width(),
                                 [mlps = mlps_](const DispatchBuffer& dispatched) {
                                   dispatched.is_backward() ? mlps->backward(dispatched, {})
                                                            : mlps->forward(dispatched, {});
                                 },
                                 builder.widens_stream()})),
      activation_(description.activation) {
  if (description.router.own_norm && description.shared)
    throw Error(
        "a router with its own norm adds to the stream's gradient too early for a shared expert");
  if (description.latent) latent_.emplace(*description.latent, builder);
  if (description.shared) shared_.emplace(*description.shared, builder);
  if (description.shared_gate)
    shared_gate_.emplace(Projection{*description.shared_gate, 1}, description.norm.width, 1,
                         builder);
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

Experts::Routed Experts::route(const Router::Inputs& inputs, const Pass& pass) const {
  const Tensor& normed = inputs.normed;
  Routed routed{router_.choose(inputs), latent_ ? latent_->in.new_output(pass) : normed};
  if (latent_) latent_->in.apply(normed, routed.input, pass);
  return routed;
}

void Experts::run_experts(const Routed& routed, const Saved& own, const Tensor& sums,
                          const Pass& pass) const {
  const DispatchBuffer dispatched{routed.choice.route.ends,
                                  ops::spread(routed.input, routed.choice.route, Weighted::no)};
  if (send_) {
    send_(dispatched);
  } else {
    pass.decodes() ? mlps_->decode(dispatched) : mlps_->forward(dispatched, kept_in(own));
  }
  ops::combine(dispatched.rows, routed.choice.route, Weighted::yes, sums, mlps_->headroom());
}

void Experts::add_shared(const Tensor& normed, const Saved& own, const Tensor& output,
                         const Pass& pass) const {
  const auto& [in, out] = shared_.value();
  in.apply(normed, own[kSharedProjected], pass);
  const Activations activated = out.new_input(pass);
  ops::gate(activation_, own[kSharedProjected], activated.values());
  const Tensor shared = scratch_like(output);
  out.forward(out.fetch(pass), activated, shared, {}, pass);
  if (shared_gate_) shared.mul_(shared_gate_->logits(normed).sigmoid_());
  output.add_(shared);
  pass.show("shared expert", output);
}

Saved Experts::forward(Stream& stream, const Pass& whole) const {
  const Tensor all_normed = ops::scratch_for(norm_, stream.residual);
  stream = {ops::add_norm(stream.residual, stream.branch, norm_, all_normed)};
  whole.show("norm", all_normed);
  stream.branch = scratch_like(stream.residual);
  // Experts on other ranks keep nothing, since nobody knows beforehand how many rows they get.
  Saved saved = whole.keeps_all ? new_saved(stream.residual, whole, /*for_experts=*/!send_)
                                : Saved{stream.residual};

  for_each_tile(whole.tile.rows, whole.tile_rows, [&](Tile tile) {
    const Pass pass = whole.on(tile);
    const Saved own =
        pass.keeps_all ? rows_of(saved, tile) : new_saved({}, pass, /*for_experts=*/false);
    const Tensor normed = tile.of(all_normed);
    const Tensor output = tile.of(stream.branch);
    const Routed routed = route({tile.of(stream.residual), normed}, pass);
    pass.show("router", routed.choice.logits);
    if (pass.balance != nullptr && !pass.repeats) pass.balance->count(routed.choice.route, tile);

    run_experts(routed, own, latent_ ? own[kLatentSums] : output, pass);
    if (latent_) latent_->out.apply(own[kLatentSums], output, pass);
    pass.show("experts", output);
    if (shared_) add_shared(normed, own, output, pass);
  });
  return saved;
}

Tensor Experts::backward_routed(const Tensor& normed, const Saved& own, bool kept_all,
                                const Gradients& gradients, const Pass& pass) const {
  Tensor gradient = pass.tile.of(gradients.branch.values());
  const Router::Inputs inputs{own[kInput], normed};
  const Routed routed = route(inputs, pass);
  const ops::Route& taken = routed.choice.route;
  if (latent_) {
    if (!kept_all) run_experts(routed, own, own[kLatentSums], pass);
    gradient = latent_->out.apply_backward(own[kLatentSums], gradient, pass);
  }
  const Tensor& scale = pass.gradient_scale;
  const DispatchBuffer dispatched{
      .ends = taken.ends,
      .rows = ops::spread(routed.input, taken, Weighted::no),
      .gradient = ops::spread(gradient, taken, Weighted::yes),
      .gate_gradients = scratch({taken.rows.numel(), 1}, taken.weights.options()),
      .scales = scale.defined() ? scale.expand({taken.rows.numel(), 1}) : Tensor()};
  send_ ? send_(dispatched) : mlps_->backward(dispatched, kept_in(own));
  gradient = scratch_like(routed.input);
  ops::combine(dispatched.gradient, taken, Weighted::no, gradient);
  if (latent_) gradient = latent_->in.apply_backward(normed, gradient, pass);
  pass.show("experts", gradient);

  router_.backward(inputs, routed.choice, dispatched.gate_gradients,
                   {pass.tile.of(gradients.stream), gradient}, pass);
  pass.show("router", gradient);
  return gradient;
}

// As with the routed experts, a gate's gradient is the same before the last product as after it.
Tensor Experts::backward_shared(const Tensor& normed, const Saved& own, Tensor gradient,
                                const Pass& pass) const {
  const auto& [in, out] = shared_.value();
  const Tensor gates = shared_gate_ ? shared_gate_->logits(normed).sigmoid_() : Tensor();
  if (gates.defined()) gradient = scratch_like(gradient).copy_(gradient).mul_(gates);
  const Tensor& projected = own[kSharedProjected];
  const Tensor activated = scratch({pass.tile.rows, out.inputs()}, projected.options());
  ops::gate(activation_, projected, activated);
  const Tensor projected_gradient = scratch_like(projected);
  const Tensor activated_gradient = out.apply_backward(activated, gradient, pass);
  ops::gate_backward(activation_, projected, activated_gradient, projected_gradient, activated);
  Tensor normed_gradient = in.apply_backward(normed, projected_gradient, pass);
  if (!shared_gate_) return normed_gradient;

  const Tensor dots = scratch_like(gates);
  ops::row_dots(activated, activated_gradient, dots);
  const Tensor by_logit =
      scratch(dots.sizes(), normed.options()).copy_(dots.mul_(gates.neg_().add_(1)));
  shared_gate_->backward(normed, by_logit, normed_gradient);
  return normed_gradient;
}

void Experts::backward(Saved saved, const Gradients& gradients, const Pass& whole) const {
  const bool kept_all = saved.size() == kSlots;
  for_each_tile(whole.tile.rows, whole.tile_rows, [&](Tile tile) {
    const Pass pass = whole.on(tile);
    const Saved own = kept_all ? rows_of(saved, tile)
                               : new_saved(tile.of(saved[kInput]), pass, /*for_experts=*/false);
    const Tensor normed = ops::scratch_for(norm_, own[kInput]);
    ops::add_norm(own[kInput], {}, norm_, normed);

    const Tensor normed_gradient = backward_routed(normed, own, kept_all, gradients, pass);
    if (shared_) {
      if (!kept_all) shared_->in.apply(normed, own[kSharedProjected], pass);
      normed_gradient.add_(backward_shared(normed, own, tile.of(gradients.branch.values()), pass));
      pass.show("shared expert", normed_gradient);
    }
    ops::add_norm_backward(own[kInput], norm_, normed_gradient, tile.of(gradients.stream));
    pass.show("norm", tile.of(gradients.stream));
  });
}

}  // namespace ftune
