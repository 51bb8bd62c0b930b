#include "engine/passes.hpp"

#include <utility>

#include "ops/rows.hpp"

namespace ftune::passes {
namespace {

struct Finished {
  Tensor sum;
  Tensor normed;
};

Finished finish(const Model& model, const Stream& stream) {
  model.exchange->fetch(model.units().head());
  const Tensor normed = ops::scratch_for(model.final_norm, stream.residual);
  return {ops::add_norm(stream.residual, stream.branch, model.final_norm, normed), normed};
}

// Rows that predict no target need neither the last norm nor the head.
Finished finish_targets(const Model& model, Stream stream, const Batch& batch) {
  stream.residual = ops::gather_rows(stream.residual, batch.target_rows);
  if (stream.branch.defined()) stream.branch = ops::gather_rows(stream.branch, batch.target_rows);
  return finish(model, stream);
}

Finished infer_targets(const Model& model, const Batch& batch, const Chunking& chunking) {
  return finish_targets(model, LayerLoop(model, batch, chunking.tile).infer(), batch);
}

// Dividing the cap too divides what comes out of it.
ops::OutputLayer head_for(const Model& model, const Batch& batch) {
  ops::OutputLayer head = model.head;
  head.scale /= batch.temperature;
  head.cap /= batch.temperature;
  return head;
}

struct HeadResult {
  Tensor log_probabilities;
  Activations gradient;  // Of the last stream, with the margin that the blocks need.
};

// Forward through the head, and back.
HeadResult backward_through_head(const Model& model, const Batch& batch, const LayerLoop& loop,
                                 Finished targets, const Training& training) {
  const std::string& norm = model.description.final_norm.module;
  loop.show({norm, "norm"}, targets.normed);
  const Tensor log_probabilities =
      ops::score(targets.normed, head_for(model, batch), batch.target_ids,
                 training.plan.chunking.loss_chunk, training.gradients);
  Tensor normed_gradient = std::move(targets.normed);
  loop.show({model.description.head, "loss"}, log_probabilities);
  loop.show({model.description.head, "loss", /*backward=*/true}, normed_gradient);

  const Tensor at_targets = scratch_like(normed_gradient).zero_();
  ops::add_norm_backward(targets.sum, model.final_norm, std::exchange(normed_gradient, {}),
                         at_targets);
  loop.show({norm, "norm", /*backward=*/true}, at_targets);

  Activations gradient(batch.tokens(), model.description.width, model.gradient_margin(),
                       at_targets.options());
  ops::add_rows(gradient.values().zero_(), batch.target_rows, at_targets);
  return {log_probabilities, gradient};
}

}  // namespace

Tensor score(const Model& model, const Batch& batch, const Chunking& chunking) {
  const Tensor hidden = infer_targets(model, batch, chunking).normed;
  return ops::score(hidden, head_for(model, batch), batch.target_ids, chunking.loss_chunk);
}

Tensor logits(const Model& model, const Batch& batch, const Chunking& chunking) {
  const Tensor hidden = infer_targets(model, batch, chunking).normed;
  return ops::logits(hidden, model.head);
}

Trained accumulate(const Model& model, const Batch& batch, const Training& training) {
  Replay* const replay = training.replay;
  LayerLoop loop(model, replay != nullptr ? replay->hold(batch) : batch,
                 training.plan.chunking.tile, training.observer);
  const auto forward = [&] {
    return loop.forward(training.plan.policy, training.host, training.balance);
  };
  Finished targets =
      finish_targets(model, replay != nullptr ? replay->forward(forward) : forward(), batch);
  const HeadResult head = backward_through_head(model, batch, loop, std::move(targets), training);
  const auto backward = [&] { loop.backward(head.gradient); };
  replay != nullptr ? replay->backward(backward) : backward();
  return {head.log_probabilities, loop.offloaded_bytes()};
}

void next_products(const Model& model, const Batch& batch, const Cache& cache,
                   const Tensor& products) {
  const Stream stream = LayerLoop(model, batch, batch.tokens()).infer(&cache);
  ops::output_products(products, finish(model, stream).normed, model.head);
}

}  // namespace ftune::passes
