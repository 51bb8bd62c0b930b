#include "optim/guard.hpp"

#include <cmath>
#include <utility>

#include "kernels/guard.hpp"
#include "ops/dispatch.hpp"

namespace ftune::optim {
namespace {

// A vector that adds up to the square of the norm of the group's scaled gradients.
Tensor squares_of(const TensorGroup& group) {
  const kernels::TrainedTensors tables = group.tables();
  Tensor squares = group.tensors().front().value.new_empty({tables.chunk_count}, at::kDouble);
  const auto reference = [&] {
    const Tensor sum = squares.zero_()[0];
    for (const TrainedTensor& tensor : group.tensors())
      sum.add_(tensor.gradient.to(at::kDouble).square().sum());
  };
  ops::dispatch("guard", squares, ops::kAllInputs, reference, [&](kernels::Stream stream) {
    kernels::sum_gradient_squares(tables, squares.data_ptr<double>(), stream);
  });
  return squares;
}

}  // namespace

Verdict Verdict::to(at::Device device) const {
  return {.gradient_factor = gradient_factor.to(device), .applied = applied.to(device)};
}

Guard::Guard(std::vector<TensorGroup> groups, AllReduce all_reduce)
    : groups_(std::move(groups)),
      all_reduce_(std::move(all_reduce)),
      loss_scale_(groups_.at(0).tensors().front().value.new_ones({}, at::kFloat)) {
  if (!groups_.front().in_fp16()) return;
  loss_scale_.fill_(kernels::kFirstLossScale);
  good_steps_ = loss_scale_.new_zeros({}, at::kLong);
}

// Of all groups and ranks.
Tensor Guard::gradient_squares() const {
  if (!is_spread()) return squares_of(groups_.front());
  const Tensor total = loss_scale_.new_zeros({}, at::kDouble);
  for (const TensorGroup& group : groups_) total.add_(squares_of(group).sum().to(total.device()));
  if (all_reduce_) all_reduce_(total);
  return total.view(1);
}

Verdict Guard::judge(const Tensor& loss, double max_gradient_norm) const {
  ops::expect_shape(loss, {});
  const Tensor squares = gradient_squares();
  const Tensor own_loss = loss.to(squares.device());
  Verdict verdict{squares.new_empty({}), squares.new_empty({}), squares.new_empty({}),
                  squares.new_zeros({})};
  const auto reference = [&] {
    const auto scale = loss_scale_.item<double>();
    const double norm = std::sqrt(squares.sum().item<double>()) / scale;
    verdict.gradient_norm.fill_(norm);
    verdict.gradient_factor.fill_(kernels::clipping_factor(norm, max_gradient_norm) / scale);
    verdict.applied.fill_(std::isfinite(loss.item<double>()) && std::isfinite(norm) ? 1 : 0);
  };
  ops::dispatch("guard", squares, ops::kAllInputs, reference, [&](kernels::Stream stream) {
    kernels::judge_step({.squares = squares.const_data_ptr<double>(),
                         .count = squares.numel(),
                         .loss = own_loss.const_data_ptr<double>(),
                         .loss_scale = loss_scale_.const_data_ptr<float>(),
                         .max_gradient_norm = max_gradient_norm,
                         .gradient_norm = verdict.gradient_norm.data_ptr<double>(),
                         .gradient_factor = verdict.gradient_factor.data_ptr<double>(),
                         .applied = verdict.applied.data_ptr<double>()},
                        stream);
  });
  return verdict;
}

void Guard::agree(std::span<const Verdict> copies) const {
  if (!is_spread()) return;
  const Tensor refusals = loss_scale_.new_zeros({}, at::kDouble);
  for (const Verdict& copy : copies) refusals.add_(1 - copy.applied.to(refusals.device()));
  if (all_reduce_) all_reduce_(refusals);
  refusals.eq_(0);
  for (const Verdict& copy : copies) copy.applied.copy_(refusals);
}

void Guard::rescale(const Tensor& loss, const Verdict& verdict) const {
  if (!good_steps_.defined()) return;
  const Tensor own_loss = loss.to(loss_scale_.device());
  const kernels::GuardRescale job{.loss = own_loss.const_data_ptr<double>(),
                                  .gradient_norm = verdict.gradient_norm.const_data_ptr<double>(),
                                  .applied = verdict.applied.const_data_ptr<double>(),
                                  .loss_scale = loss_scale_.data_ptr<float>(),
                                  .good_steps = good_steps_.data_ptr<std::int64_t>(),
                                  .lowered_scale = verdict.lowered_scale.data_ptr<double>()};
  const auto reference = [&] {
    const bool overflowed = std::isfinite(*job.loss) && !std::isfinite(*job.gradient_norm);
    const bool lowered =
        kernels::adapt_loss_scale(*job.loss_scale, *job.good_steps, *job.applied != 0, overflowed);
    *job.lowered_scale = lowered ? 1 : 0;
  };
  ops::dispatch("guard", own_loss, ops::kAllInputs, reference,
                [&](kernels::Stream stream) { kernels::rescale_loss(job, stream); });
}

std::vector<NamedTensor> Guard::state() const {
  if (!good_steps_.defined()) return {};
  return {{"loss_scale", loss_scale_}, {"good_steps", good_steps_}};
}

}  // namespace ftune::optim
