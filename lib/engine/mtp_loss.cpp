#include "engine/mtp_loss.hpp"

#include <utility>
#include <vector>

#include <ATen/ops/arange.h>

#include "model/blocks/mtp.hpp"
#include "ops/gradient_scale.hpp"
#include "ops/rows.hpp"
#include "support/random.hpp"
#include "tensor/arena.hpp"

namespace ftune::passes {
namespace {

constexpr std::string_view kPlace = "the MTP module";

// One run of the module over the batch.
class Depth {
 public:
  Depth(const Model& model, const Batch& batch, const LayerLoop& loop, const Training& training,
        std::int64_t number)
      : model_(&model),
        loop_(&loop),
        training_(&training),
        batch_(batch),
        // A sequence's last rows read the next one's tokens, but no target depends on those rows.
        ahead_(at::arange(number, number + batch.tokens(), batch.ids.options())
                   .clamp_max_(batch.tokens() - 1)),
        counts_(batch.positions.gather(0, batch.target_rows).ge(number).to(at::kLong)),
        rows_(batch.target_rows.sub(counts_, number)) {
    // Each depth has its own dropout. Keys that are close would give shifts of one mask.
    const auto key = static_cast<std::int64_t>(RandomKey().with("depth").with(number).value());
    batch_.row_keys = batch.row_keys.bitwise_xor(key);
  }

  // Returns the hidden state for the next depth.
  Tensor forward(const Tensor& hidden) {
    Tensor output = scratch_like(hidden);
    kept_ = model_->mtp->forward({ops::gather_rows(loop_->embedded(), ahead_), hidden}, output,
                                 pass_through(/*backward=*/false));
    at_targets_ = ops::gather_rows(output, rows_);
    score();
    return output;
  }

  // From what later depths make of the output's gradient, to the gradient of `hidden`.
  Tensor backward(const Tensor& gradient, const Tensor& embedded_gradient) {
    ops::add_rows(gradient, rows_, std::exchange(at_targets_, {}));
    Pass pass = pass_through(/*backward=*/true);
    if (model_->stream_type != gradient.scalar_type())
      pass.gradient_level = ops::gradient_level(gradient, training_->loss_scale);
    const Mtp::Inputs inputs = model_->mtp->backward(std::exchange(kept_, {}), gradient, pass);
    ops::add_rows(embedded_gradient, ahead_, inputs.embedded);
    return inputs.hidden;
  }

 private:
  Pass pass_through(bool backward) const {
    const Plan& plan = training_->plan;
    Pass pass{.batch = batch_,
              .training = true,
              .keeps_all = !backward && plan.policy.selective == 0,
              .tile_rows = plan.chunking.tile};
    if (training_->observer) {
      pass.watch = [=, this](std::string_view operation, const Tensor& result) {
        loop_->show({kPlace, operation, backward}, result);
      };
    }
    return pass;
  }

  // Turns `at_targets_` into its gradient.
  void score() const {
    const MtpDescription& mtp = model_->description.mtp.value();
    const Tensor shares =
        counts_.to(at::kFloat).mul_(mtp.loss_weight / static_cast<double>(mtp.depth));
    const auto gradients = [&](const Tensor& chunk, std::int64_t first) {
      return training_->gradients(chunk, first) * shares.narrow(0, first, chunk.size(0));
    };
    const Tensor scores =
        ops::score(at_targets_, on_device(model_->head, *model_), batch_.target_ids,
                   training_->plan.chunking.loss_chunk, gradients);
    loop_->show({kPlace, "loss"}, scores);
    if (training_->mtp_sum.defined()) training_->mtp_sum.add_((scores * counts_).sum(at::kDouble));
  }

  const Model* model_;
  const LayerLoop* loop_;
  const Training* training_;
  Batch batch_;
  Tensor ahead_;   // [tokens]: the row whose embedding each row reads.
  Tensor counts_;  // [targets]: 1, or 0 for one that is too near the start of its sequence.
  Tensor rows_;    // [targets]: the row that predicts each.
  Mtp::Kept kept_;
  Tensor at_targets_;
};

}  // namespace

Tensor accumulate_mtp(const Model& model, const Batch& batch, const LayerLoop& loop,
                      const Stream& last, const Tensor& last_gradient, const Training& training) {
  Tensor hidden = ops::scratch_for(model.final_norm, last.residual);
  const Tensor sum = ops::add_norm(last.residual, last.branch, model.final_norm, hidden);
  std::vector<Depth> depths;
  for (std::int64_t number = 1; number <= model.description.mtp.value().depth; ++number)
    hidden = depths.emplace_back(model, batch, loop, training, number).forward(hidden);

  Tensor embedded_gradient = scratch_like(hidden).zero_();
  Tensor gradient = std::exchange(hidden, {}).zero_();  // Nothing reads the last depth's output.
  for (; !depths.empty(); depths.pop_back())
    gradient = depths.back().backward(gradient, embedded_gradient);
  ops::add_norm_backward(sum, model.final_norm, gradient, last_gradient);
  return embedded_gradient;
}

}  // namespace ftune::passes
