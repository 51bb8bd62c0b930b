#include "model/blocks/normed_branch.hpp"

namespace ftune {

Saved NormedBranch::forward(Stream& stream, const Pass& pass) const {
  Saved saved = inner_->forward(stream, pass);
  saved.push_back(std::exchange(stream.branch, scratch_like(stream.branch)));
  ops::add_norm(saved.back(), {}, norm_, stream.branch);
  pass.show("last norm", stream.branch);
  return saved;
}

void NormedBranch::backward(Saved saved, const Gradients& gradients, const Pass& pass) const {
  const Activations before_norm(pass.tile.rows, gradients.stream.size(1), inner_->gradient_margin(),
                                gradients.stream.options());
  ops::add_norm_backward(saved.back(), norm_, gradients.branch.values(),
                         before_norm.values().zero_());
  pass.show("last norm", before_norm.values());
  saved.pop_back();
  inner_->backward(std::move(saved), {before_norm, gradients.stream}, pass);
}

}  // namespace ftune
