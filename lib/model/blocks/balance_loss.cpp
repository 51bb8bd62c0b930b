#include "model/blocks/balance_loss.hpp"

#include <utility>
#include <vector>

#include "ops/matmul.hpp"
#include "tensor/device.hpp"

namespace ftune {

BalanceLoss::BalanceLoss(const ModelDescription& model, const Batch& batch,
                         std::span<const double> shares, Tensor loss_scale)
    : loss_scale_(std::move(loss_scale)) {
  std::int64_t experts = 0;
  std::int64_t blocks = 0;
  for (const BlockDescription& block : model.blocks) {
    if (const auto* routed = std::get_if<ExpertsDescription>(&block)) {
      experts = routed->routing.experts;
      ++blocks;
    }
  }
  std::vector<std::int64_t> sequence_of_row;
  std::vector<float> factors;
  const std::vector<std::int32_t>& starts = batch.rows.starts;
  for (std::int64_t i = 0; i < std::ssize(shares); ++i) {
    sequence_of_row.resize(starts[i + 1], i);
    const auto rows = static_cast<double>(blocks * (starts[i + 1] - starts[i]));
    factors.push_back(static_cast<float>(shares[i] * model.balance_weight *
                                         static_cast<double>(experts) / (rows * rows)));
  }
  sequence_of_row_ = upload(sequence_of_row, batch.ids.device());
  factors_ = upload(factors, batch.ids.device()).unsqueeze(1);
  choices_ = factors_.new_zeros({std::ssize(shares), experts});
  scores_ = choices_.clone();
}

void BalanceLoss::move_to(at::Device device) {
  ftune::move_to(device, {&sequence_of_row_, &factors_, &loss_scale_, &choices_, &scores_});
}

void BalanceLoss::count(const ops::Route& route, Tile rows) const {
  const Tensor chosen = route.scores.new_zeros(route.scores.sizes()).scatter_(1, route.experts, 1);
  // As a product, since ATen's sums by index have no fixed order on a GPU.
  const Tensor belongs = chosen.new_zeros({rows.rows, choices_.size(0)})
                             .scatter_(1, rows.of(sequence_of_row_).unsqueeze(1), 1)
                             .t();
  ops::matmul(choices_, belongs, chosen, {.keep = 1});
  ops::matmul(scores_, belongs, route.scores, {.keep = 1});
}

Tensor BalanceLoss::loss() const { return (factors_ * choices_ * scores_).sum(at::kDouble); }

Tensor BalanceLoss::gradients(Tile rows) const {
  return (factors_ * loss_scale_ * choices_).index_select(0, rows.of(sequence_of_row_));
}

}  // namespace ftune
