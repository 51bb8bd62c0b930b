#include "engine/passes.hpp"

#include <utility>

#include "engine/mtp_loss.hpp"
#include "ops/divergence.hpp"
#include "ops/gradient_scale.hpp"
#include "ops/rows.hpp"
#include "ops/token_rows.hpp"
#include "tensor/arena.hpp"
#include "tensor/transfer.hpp"

namespace ftune::passes {
namespace {

struct Finished {
  Tensor sum;
  Tensor normed;
};

Finished finish(const Model& model, const Stream& stream) {
  model.exchange->fetch(model.units().head());
  ops::place_rows(model.head.weight, model.head.rows);
  const Tensor normed = ops::scratch_for(model.final_norm, stream.residual);
  return {ops::add_norm(stream.residual, stream.branch, model.final_norm, normed), normed};
}

// Rows that predict no target need neither the last norm nor the head.
Finished finish_targets(const Model& model, Stream stream, const Batch& batch) {
  for (Tensor* part : {&stream.residual, &stream.branch}) {
    if (!part->defined()) continue;
    *part = model.ends_on_targets ? part->narrow(0, 0, batch.target_rows.size(0))
                                  : ops::gather_rows(*part, batch.target_rows);
  }
  return finish(model, stream);
}

Finished infer_targets(const Model& model, const Batch& batch, const Chunking& chunking) {
  return finish_targets(model, LayerLoop(model, batch, chunking.tile).infer(), batch);
}

// Dividing the cap too divides what comes out of it.
ops::OutputLayer head_at(const Model& model, double temperature) {
  ops::OutputLayer head = model.head;
  head.scale /= temperature;
  head.cap /= temperature;
  return head;
}

// From the last norm's output to a score for each target. It runs any teacher when it is made, so
// that the two models' activations never exist together.
class Scorer {
 public:
  Scorer(const Model& model, const Batch& batch, const Chunking& chunking,
         const std::optional<Teacher>& teacher)
      : model_(&model),
        teacher_(teacher ? &teacher->model : nullptr),
        head_(head_at(model, teacher ? teacher->temperature : batch.temperature)),
        target_ids_(batch.target_ids),
        chunk_(chunking.loss_chunk) {
    if (!teacher) return;
    teaching_ = {infer_targets(teacher->model, batch, chunking).normed,
                 head_at(teacher->model, teacher->temperature), teacher->beta};
  }

  void show(const LayerLoop& loop) const {
    if (teaching_) loop.show({"the teacher", "last norm"}, teaching_->hidden);
  }

  Tensor score(const Tensor& hidden, const ops::TokenGradients& gradients = {}) const {
    const ops::OutputLayer head = on_device(head_, *model_);
    if (!teaching_) return ops::score(hidden, head, target_ids_, chunk_, gradients);
    ops::Teaching teaching = *teaching_;
    teaching.layer = on_device(teaching.layer, *teacher_);
    return ops::score_against(hidden, head, teaching, chunk_, gradients);
  }

  // Joint gradients take one more trip through the head alone, in the scratch memory of the next.
  Tensor score_and_backward(const Tensor& hidden, const Training& training) const {
    if (!training.joint) return score(hidden, training.gradients);
    const std::int64_t drawn = scratch_count();
    const Tensor scores = score(hidden);
    skip_scratch_to(drawn);
    return score(hidden, training.joint(scores));
  }

 private:
  const Model* model_;
  const Model* teacher_;  // May be null.
  ops::OutputLayer head_;
  Tensor target_ids_;
  std::int64_t chunk_;
  std::optional<ops::Teaching> teaching_;
};

struct HeadResult {
  Tensor log_probabilities;
  Activations gradient;  // Of the last stream, with the margin that the blocks need.
  Tensor level;
};

// Forward through the head, and back.
HeadResult backward_through_head(const Model& model, const Batch& batch, const LayerLoop& loop,
                                 Finished targets, const Scorer& scorer, const Training& training) {
  const std::string& norm = model.description.final_norm.module;
  loop.show({norm, "norm"}, targets.normed);
  const Tensor log_probabilities = scorer.score_and_backward(targets.normed, training);
  Tensor normed_gradient = std::move(targets.normed);
  loop.show({model.description.head, "loss"}, log_probabilities);
  loop.show({model.description.head, "loss", /*backward=*/true}, normed_gradient);

  const bool stream_is_wider = model.stream_type != normed_gradient.scalar_type();
  const Tensor level =
      stream_is_wider ? ops::gradient_level(normed_gradient, training.loss_scale) : Tensor();
  const Tensor& rows = model.ends_on_targets ? batch.last_rows : batch.target_rows;
  const Activations gradient(rows.size(0), model.description.width, model.gradient_margin(),
                             targets.sum.options());
  const Tensor at_targets = gradient.values().zero_().narrow(0, 0, targets.sum.size(0));
  ops::add_norm_backward(targets.sum, model.final_norm, std::exchange(normed_gradient, {}),
                         at_targets);
  loop.show({norm, "norm", /*backward=*/true}, at_targets);
  if (model.ends_on_targets) return {log_probabilities, gradient, level};
  return {log_probabilities, spread_gradient(model, at_targets, rows, batch.tokens()), level};
}

}  // namespace

ops::OutputLayer on_device(ops::OutputLayer head, const Model& model) {
  if (!model.parallelism.placement.head) return head;
  const Tensor copy = scratch_like(head.weight);
  Transfer(copy, head.weight).await();
  head.weight = copy;
  return head;
}

Tensor score(const Model& model, const Batch& batch, const Chunking& chunking,
             const std::optional<Teacher>& teacher) {
  const Scorer scorer(model, batch, chunking, teacher);
  const Tensor hidden = infer_targets(model, batch, chunking).normed;
  return scorer.score(hidden);
}

Tensor logits(const Model& model, const Batch& batch, const Chunking& chunking) {
  const Tensor hidden = infer_targets(model, batch, chunking).normed;
  return ops::logits(hidden, on_device(model.head, model));
}

Trained accumulate(const Model& model, const Batch& batch, const Training& training,
                   const std::optional<Teacher>& teacher) {
  const Scorer scorer(model, batch, training.plan.chunking, teacher);
  Replay* const replay = training.replay;
  LayerLoop loop(model, replay != nullptr ? replay->hold(batch) : batch,
                 training.plan.chunking.tile, training.observer);
  scorer.show(loop);
  const auto forward = [&] {
    return loop.forward(training.plan.policy, training.host, training.balance);
  };
  Stream last = replay != nullptr ? replay->forward(forward) : forward();
  Finished targets = finish_targets(model, model.mtp ? last : std::exchange(last, {}), batch);
  HeadResult head = backward_through_head(model, batch, loop, std::move(targets), scorer, training);
  const Tensor from_mtp = model.mtp ? accumulate_mtp(model, batch, loop, std::exchange(last, {}),
                                                     head.gradient.values(), training)
                                    : Tensor();
  const auto backward = [&] { loop.backward(std::move(head.gradient), head.level, from_mtp); };
  replay != nullptr ? replay->backward(backward) : backward();
  return {head.log_probabilities, loop.offloaded_bytes()};
}

void next_products(const Model& model, const Batch& batch, const Cache& cache,
                   const Tensor& products) {
  const Stream stream = LayerLoop(model, batch, batch.tokens()).infer(&cache);
  ops::output_products(products, finish(model, stream).normed, model.head);
}

}  // namespace ftune::passes
