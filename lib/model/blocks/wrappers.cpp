#include "model/blocks/wrappers.hpp"

#include "ops/rows.hpp"

namespace ftune {

Saved NormedBranch::forward(Stream& stream, const Pass& pass) const {
  Saved saved = inner().forward(stream, pass);
  saved.push_back(std::exchange(stream.branch, scratch_like(stream.branch)));
  ops::add_norm(saved.back(), {}, norm_, stream.branch);
  pass.show("last norm", stream.branch);
  return saved;
}

void NormedBranch::backward(Saved saved, const Gradients& gradients, const Pass& pass) const {
  const Activations before_norm(pass.tile.rows, gradients.stream.size(1), inner().gradient_margin(),
                                gradients.stream.options());
  ops::add_norm_backward(saved.back(), norm_, gradients.branch.values(),
                         before_norm.values().zero_());
  pass.show("last norm", before_norm.values());
  saved.pop_back();
  inner().backward(std::move(saved), {before_norm, gradients.stream}, pass);
}

Saved NormedStream::forward(Stream& stream, const Pass& pass) const {
  const Tensor normed = scratch_like(stream.residual);
  const Tensor input = ops::add_norm(stream.residual, stream.branch, norm_, normed);
  stream = {normed};
  Saved saved = inner().forward(stream, pass);
  saved.insert(saved.begin(), input);
  return saved;
}

void NormedStream::backward(Saved saved, const Gradients& gradients, const Pass& pass) const {
  const Tensor input = saved.front();
  saved.erase(saved.begin());
  inner().backward(std::move(saved), gradients, pass);
  const Tensor normed_gradient = scratch_like(gradients.stream).copy_(gradients.stream);
  ops::add_norm_backward(input, norm_, normed_gradient, gradients.stream.zero_());
}

Saved ScaledStream::forward(Stream& stream, const Pass& pass) const {
  Saved saved = inner().forward(stream, pass);
  ops::scaled_sum(stream.residual, stream.branch, factor_, stream.branch);
  stream = {stream.branch};
  return saved;
}

void ScaledStream::backward(Saved saved, const Gradients& gradients, const Pass& pass) const {
  ops::scaled_sum(gradients.stream, {}, factor_, gradients.stream);
  inner().backward(std::move(saved), gradients, pass);
}

}  // namespace ftune
