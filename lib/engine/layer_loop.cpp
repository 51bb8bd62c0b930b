#include "engine/layer_loop.hpp"

#include <algorithm>
#include <utility>

namespace ftune {
namespace {

struct Keep {
  std::vector<Saved>* saved = nullptr;
  std::vector<Cache>* caches = nullptr;
};

Stream run_forward(const Model& model, Pass pass, Keep keep = {}) {
  Stream stream{.residual = model.embedding.value.index_select(0, pass.batch.ids)};
  if (model.description.embedding_scale != 1) {
    stream.residual.mul_(model.description.embedding_scale);
  }
  for (std::size_t i = 0; i < model.blocks.size(); ++i) {
    if (keep.caches != nullptr) pass.cache = &(*keep.caches)[i];
    Saved saved = model.blocks[i]->forward(stream, pass);
    if (keep.saved != nullptr) keep.saved->push_back(std::move(saved));
  }
  return stream;
}

void run_backward(const Model& model, const Pass& pass, std::vector<Saved> saved,
                  const Activations& gradient) {
  for (; !saved.empty(); saved.pop_back()) {
    model.blocks[saved.size() - 1]->backward(saved.back(), gradient, pass);
  }
  if (model.embedding.gradient.defined()) {
    const Tensor by_token = gradient.values().to(at::kFloat) * model.description.embedding_scale;
    model.embedding.gradient.index_put_({pass.batch.ids}, by_token, /*accumulate=*/true);
  }
}

struct Finished {
  Tensor sum;
  Tensor normed;
};

Finished finish(const Model& model, const Stream& stream) {
  const Tensor normed = stream.residual.new_empty(stream.residual.sizes());
  return {ops::add_norm(stream.residual, stream.branch, model.final_norm, normed), normed};
}

// Rows that predict no target need neither the last norm nor the head.
Finished finish_targets(const Model& model, const Stream& stream, const Batch& batch) {
  return finish(model, {stream.residual.index_select(0, batch.target_rows),
                        stream.branch.index_select(0, batch.target_rows)});
}

// The gradient of the whole stream, with the margin that its blocks need, from the targets' rows.
Activations stream_gradient(const Model& model, const Batch& batch, const Finished& targets,
                            const Tensor& normed_gradient) {
  const Tensor at_targets = targets.sum.new_zeros(targets.sum.sizes());
  ops::add_norm_backward(targets.sum, model.final_norm, normed_gradient, at_targets);

  std::int64_t margin = 0;
  for (const auto& block : model.blocks) margin = std::max(margin, block->gradient_margin());
  Activations gradient(batch.tokens(), model.description.width, margin, at_targets.options());
  gradient.values().zero_().index_copy_(0, batch.target_rows, at_targets);
  return gradient;
}

}  // namespace

Tensor score(const Model& model, const Batch& batch, std::int64_t loss_chunk) {
  const Finished targets = finish_targets(model, run_forward(model, {batch}), batch);
  return ops::score(targets.normed, model.head, batch.target_ids, loss_chunk).log_probabilities;
}

Tensor accumulate(const Model& model, const Batch& batch, std::int64_t loss_chunk,
                  const ops::Slopes& slopes) {
  const Pass pass{.batch = batch, .training = true};
  std::vector<Saved> saved;
  const Finished targets =
      finish_targets(model, run_forward(model, pass, {.saved = &saved}), batch);
  const ops::Scored scored =
      ops::score(targets.normed, model.head, batch.target_ids, loss_chunk, slopes);
  run_backward(model, pass, std::move(saved),
               stream_gradient(model, batch, targets, scored.hidden_gradient));
  return scored.log_probabilities;
}

Tensor all_logits(const Model& model, const Batch& batch) {
  return ops::logits(finish(model, run_forward(model, {batch})).normed, model.head);
}

Tensor next_logits(const Model& model, const Batch& batch, std::vector<Cache>& caches) {
  caches.resize(model.blocks.size());
  const Stream stream = run_forward(model, {batch}, {.caches = &caches});
  const Stream last{stream.residual.slice(0, -1), stream.branch.slice(0, -1)};
  return ops::logits(finish(model, last).normed, model.head).squeeze(0);
}

}  // namespace ftune
