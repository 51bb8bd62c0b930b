#include "model/blocks/hyper_connection.hpp"

#include <utility>

#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include "ops/hyper_connection.hpp"
#include "ops/rows.hpp"

namespace ftune {
namespace {

// The inner block's slots follow.
enum Slot : std::uint8_t { kInput, kBranch, kInjectionLogits, kSlots };

}  // namespace

StreamMixer::StreamMixer(const StreamMixerDescription& description, std::int64_t streams,
                         Builder& builder)
    : width_(description.norm.width / streams),
      norms_(streams, builder.add_norm(description.norm)),
      in_(description.in, builder),
      out_(description.out, builder) {
  for (std::size_t stream = 0; stream < norms_.size(); ++stream) {
    for (Tensor* part : {&norms_[stream].weight, &norms_[stream].weight_gradient})
      *part = columns_of(stream).of(*part);
  }
}

StreamMixer::Gates StreamMixer::gates(const Tensor& streams, const Pass& pass) const {
  const Gates gates{in_.new_input(pass),   in_.new_output(pass),   out_.new_input(pass),
                    out_.new_output(pass), in_.new_low_rank(pass), out_.new_low_rank(pass)};
  for (std::size_t stream = 0; stream < norms_.size(); ++stream) {
    const Tile own = columns_of(stream);
    ops::add_norm(own.columns_of(streams), {}, norms_[stream],
                  own.columns_of(gates.normed.values()));
  }
  in_.forward(in_.fetch(pass), gates.normed, gates.hidden, gates.in_low_rank, pass);
  Tensor activated = gates.activated.values();
  at::silu_out(activated, gates.hidden);
  out_.forward(out_.fetch(pass), gates.activated, gates.logits, gates.out_low_rank, pass);
  return gates;
}

Tensor StreamMixer::mix(const Gates& gates, at::ScalarType type) const {
  Tensor mixed = scratch({gates.logits.size(0), width_}, gates.logits.options().dtype(type));
  ops::mix_streams(gates.normed.values(), gates.logits, mixed);
  return mixed;
}

Tensor StreamMixer::backward_to_normed(const Gates& gates, const Tensor& mixed_gradient,
                                       const Pass& pass) const {
  const Tensor of_normed = scratch_like(gates.logits);
  const Activations of_hidden = in_.new_gradient(pass);
  {
    const Activations of_logits = out_.new_gradient(pass);
    ops::mix_streams_backward(
        gates.normed.values(), gates.logits,
        {ops::as_type(mixed_gradient, of_normed.scalar_type()), of_normed, of_logits.values()});
    Tensor values = of_hidden.values();
    at::silu_backward_out(
        values, out_.backward_input(out_.fetch(pass), of_logits, gates.out_low_rank, pass),
        gates.hidden);
    out_.backward_weights(of_logits, gates.activated.values(), pass);
  }
  ops::scaled_sum(of_normed,
                  in_.backward_input(in_.fetch(pass), of_hidden, gates.in_low_rank, pass), {},
                  of_normed);
  in_.backward_weights(of_hidden, gates.normed.values(), pass);
  return of_normed;
}

void StreamMixer::backward_to_streams(const Tensor& streams, const Tensor& normed_gradient,
                                      const Tensor& stream_gradient) const {
  for (std::size_t stream = 0; stream < norms_.size(); ++stream) {
    const Tile own = columns_of(stream);
    ops::add_norm_backward(own.columns_of(streams), norms_[stream], own.columns_of(normed_gradient),
                           own.columns_of(stream_gradient));
  }
}

HyperConnection::HyperConnection(std::unique_ptr<const Block> inner,
                                 const StreamMixerDescription& description, std::int64_t streams,
                                 Builder& builder)
    : Wrapper(std::move(inner)),
      mixer_(description, streams, builder),
      injection_({description.injection, streams}, description.norm.width, description.in.scale,
                 builder) {}

Saved HyperConnection::forward(Stream& stream, const Pass& pass) const {
  Saved saved(kSlots);
  saved[kInput] = stream.residual;
  {
    const StreamMixer::Gates gates = mixer_.gates(saved[kInput], pass);
    saved[kInjectionLogits] = injection_.logits(gates.normed.values());
    stream = {mixer_.mix(gates, saved[kInput].scalar_type())};
  }
  pass.show("mix of streams", stream.residual);
  for (Tensor& slot : inner().forward(stream, pass)) saved.push_back(std::move(slot));
  saved[kBranch] = stream.branch;
  stream = {ops::inject(saved[kInput], saved[kBranch], saved[kInjectionLogits])};
  pass.show("streams", stream.residual);
  return saved;
}

void HyperConnection::backward(Saved saved, const Gradients& gradients, const Pass& pass) const {
  const Tensor of_streams = gradients.branch.values();
  const at::TensorOptions options = of_streams.options();
  const Tensor of_logits = scratch(saved[kInjectionLogits].sizes(), options);
  const Tensor of_mixed = scratch(saved[kBranch].sizes(), options).zero_();
  const Tensor input = saved[kInput];
  {
    const Activations of_branch(pass.tile.rows, of_mixed.size(1), inner().gradient_margin(),
                                options);
    ops::inject_backward(saved[kBranch], saved[kInjectionLogits],
                         {of_streams, of_branch.values(), of_logits});
    saved.erase(saved.begin(), saved.begin() + kSlots);
    inner().backward(std::move(saved), {of_branch, of_mixed}, pass);
  }
  const StreamMixer::Gates gates = mixer_.gates(input, pass);
  const Tensor of_normed = mixer_.backward_to_normed(gates, of_mixed, pass);
  injection_.backward(gates.normed.values(), of_logits, of_normed);
  mixer_.backward_to_streams(input, of_normed, gradients.stream);
  pass.show("mix of streams", gradients.stream);
}

// A repeated pass starts from the input that the inner block saved.
Saved SplitStream::forward(Stream& stream, const Pass& pass) const {
  if (!pass.repeats) {
    const Tensor one = stream.residual;
    stream = {scratch({one.size(0), streams_ * one.size(1)}, one.options())};
    for (const Tensor& each : stream.residual.chunk(streams_, 1)) ops::copy_rows(each, one);
  }
  return inner().forward(stream, pass);
}

void SplitStream::backward(Saved saved, const Gradients& gradients, const Pass& pass) const {
  inner().backward(std::move(saved), gradients, pass);
  const std::vector<Tensor> each = gradients.stream.chunk(streams_, 1);
  for (std::int64_t stream = 1; stream < streams_; ++stream)
    ops::scaled_sum(each[0], each[stream], {}, each[0]);
}

Saved MergedStreams::forward(Stream& stream, const Pass& pass) const {
  Saved saved = inner().forward(stream, pass);
  saved.push_back(stream.residual);
  if (pass.repeats) return saved;
  const StreamMixer::Gates gates = mixer_.gates(stream.residual, pass);
  stream = {mixer_.mix(gates, gates.logits.scalar_type())};
  pass.show("last mix of streams", stream.residual);
  return saved;
}

// The gradient needs no scale to go into fp16: it is that of a mix of normed streams, which only
// the last norm separates from the head.
void MergedStreams::backward(Saved saved, const Gradients& gradients, const Pass& pass) const {
  {
    const Tensor streams = std::move(saved.back());
    saved.pop_back();
    const Tensor of_normed = mixer_.backward_to_normed(
        mixer_.gates(streams, pass), gradients.stream.chunk(streams_, 1).front(), pass);
    mixer_.backward_to_streams(streams, of_normed, gradients.stream.zero_());
  }
  pass.show("last mix of streams", gradients.stream);
  inner().backward(std::move(saved), gradients, pass);
}

}  // namespace ftune
