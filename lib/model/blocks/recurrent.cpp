#include "model/blocks/recurrent.hpp"

#include <utility>

namespace ftune {
namespace {

enum Slot : std::uint8_t {
  kInput,
  kOutLowRank,
  kFirstSpare,  // From here on, they can be computed again.
  kProjected = kFirstSpare,
  kInLowRank,
  kFromMixer,
  kSlots
};

}  // namespace

Recurrent::Recurrent(const RecurrentDescription& description, Builder& builder)
    : norm_(builder.add_norm(description.norm)),
      in_(description.in, builder),
      out_(description.out, builder) {}

void Recurrent::project(Stream& stream, Saved& saved, const Pass& pass) const {
  saved.resize(kSlots);
  const Activations normed = in_.new_input(pass);
  stream = {ops::add_norm(stream.residual, stream.branch, norm_, normed.values())};
  pass.show("norm", normed.values());
  saved[kInput] = stream.residual;
  saved[kProjected] = in_.new_output(pass);
  saved[kInLowRank] = in_.new_low_rank(pass);
  in_.forward(in_.fetch(pass), normed, saved[kProjected], saved[kInLowRank], pass);
  pass.show("input projection", saved[kProjected]);
}

Saved Recurrent::forward(Stream& stream, const Pass& pass) const {
  Saved saved;
  project(stream, saved, pass);
  const Activations mixed = out_.new_input(pass);
  ops::RecurrentStates states;
  if (pass.cache != nullptr) states = {pass.cache->states[pass.block], pass.cache->slots};
  if (pass.decodes()) {
    step(saved[kProjected], states, mixed.values());
  } else {
    saved[kFromMixer] = mix(saved[kProjected], pass, mixed.values(), states);
  }
  pass.show("scan", mixed.values());
  if (!pass.keeps_all) saved.resize(kFirstSpare);

  stream.branch = scratch_like(stream.residual);
  saved[kOutLowRank] = out_.new_low_rank(pass);
  out_.forward(out_.fetch(pass), mixed, stream.branch, saved[kOutLowRank], pass);
  pass.show("output projection", stream.branch);
  return saved;
}

void Recurrent::backward(Saved saved, const Gradients& gradients, const Pass& pass) const {
  if (saved.size() < kSlots) {
    Stream input{saved[kInput]};
    project(input, saved, pass);
  }
  const Activations projected_gradient = in_.new_gradient(pass);
  {
    const Tensor mixed_gradient =
        out_.backward_input(out_.fetch(pass), gradients.branch, saved[kOutLowRank], pass);
    pass.show("output projection", mixed_gradient);
    const Tensor mixed = out_.learns() ? scratch_like(mixed_gradient) : Tensor();
    mix_backward(std::exchange(saved[kProjected], {}), pass.batch,
                 std::exchange(saved[kFromMixer], {}),
                 {mixed_gradient, projected_gradient.values()}, mixed);
    pass.show("scan", projected_gradient.values());
    if (out_.learns()) out_.backward_weights(gradients.branch, mixed, pass);
  }

  const Tensor normed_gradient =
      in_.backward_input(in_.fetch(pass), projected_gradient, saved[kInLowRank], pass);
  pass.show("input projection", normed_gradient);
  const Tensor normed = in_.learns() ? ops::scratch_for(norm_, saved[kInput]) : Tensor();
  ops::add_norm_backward(saved[kInput], norm_, normed_gradient, gradients.stream, normed);
  pass.show("norm", gradients.stream);
  in_.backward_weights(projected_gradient, normed, pass);
}

}  // namespace ftune
