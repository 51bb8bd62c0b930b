#include "model/blocks/mtp.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include "ops/rows.hpp"

namespace ftune {
namespace {

Tensor half_of(const Tensor& both, std::int64_t half) {
  const std::int64_t width = both.size(1) / 2;
  return both.narrow(1, half * width, width);
}

Tensor through_norm(const Tensor& input, const ops::Norm& norm, const Tensor& normed_gradient) {
  Tensor gradient = scratch_like(input).zero_();
  ops::add_norm_backward(input, norm, normed_gradient, gradient);
  return gradient;
}

}  // namespace

Mtp::Mtp(const MtpDescription& description, std::vector<std::unique_ptr<const Block>> blocks,
         Builder& builder)
    : embedding_norm_(builder.add_norm(description.embedding_norm)),
      hidden_norm_(builder.add_norm(description.hidden_norm)),
      projection_(description.projection, builder),
      blocks_(std::move(blocks)),
      final_norm_(builder.add_norm(description.final_norm)),
      stream_type_(builder.widens_stream() ? at::kFloat
                                           : builder.options().dtype().toScalarType()) {
  for (const auto& block : blocks_) margin_ = std::max(margin_, block->gradient_margin());
}

Tensor Mtp::side_by_side(const Inputs& inputs) const {
  Tensor both = scratch({inputs.hidden.size(0), projection_.inputs()}, inputs.hidden.options());
  ops::add_norm(inputs.embedded, {}, embedding_norm_, half_of(both, 0));
  ops::add_norm(inputs.hidden, {}, hidden_norm_, half_of(both, 1));
  return both;
}

Mtp::Kept Mtp::forward(Inputs inputs, const Tensor& output, const Pass& pass) const {
  Stream stream{projection_.new_output(pass)};
  projection_.apply(side_by_side(inputs), stream.residual, pass);
  pass.show("projection", stream.residual);
  stream.residual = ops::as_type(stream.residual, stream_type_);

  Kept kept{.inputs = std::move(inputs)};
  for (const auto& block : blocks_) kept.blocks.push_back(block->forward(stream, pass));
  kept.last_stream = ops::add_norm(stream.residual, stream.branch, final_norm_, output);
  pass.show("last norm", output);
  return kept;
}

Mtp::Inputs Mtp::backward(Kept kept, const Tensor& gradient, const Pass& pass) const {
  const Activations stream(gradient.size(0), gradient.size(1), margin_,
                           gradient.options().dtype(stream_type_));
  ops::add_norm_backward(std::exchange(kept.last_stream, {}), final_norm_, gradient,
                         stream.values().zero_());
  for (const auto& block : std::views::reverse(blocks_)) {
    block->backward(std::move(kept.blocks.back()), {stream, stream.values()}, pass);
    kept.blocks.pop_back();
  }

  // This needs no scale to go into fp16. The stream is narrow again here, so what the last norm
  // took from the gradient for a block's large output has come back through that block.
  const Tensor both = projection_.apply_backward(side_by_side(kept.inputs), stream.values(), pass);
  pass.show("projection", both);
  return {through_norm(kept.inputs.embedded, embedding_norm_, half_of(both, 0)),
          through_norm(kept.inputs.hidden, hidden_norm_, half_of(both, 1))};
}

}  // namespace ftune
