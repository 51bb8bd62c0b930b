#include "ops/route.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include <ATen/ops/arange.h>
#include <ATen/ops/index_select.h>
#include <ATen/ops/log_sigmoid.h>
#include <ATen/ops/searchsorted.h>

#include "ops/dispatch.hpp"

namespace ftune::ops {
namespace {

Tensor scores_of(const Tensor& logits, const Routing& routing) {
  return routing.sigmoid ? logits.sigmoid() : logits.softmax(1);
}

// Of equals, the first.
Tensor best(const Tensor& scores, std::int64_t count) {
  return scores.argsort(/*stable=*/true, 1, /*descending=*/true).narrow(1, 0, count);
}

Tensor choose(const Tensor& scores, const Routing& routing) {
  if (routing.kept_groups == routing.groups) return best(scores, routing.chosen);
  const Tensor by_group = scores.unflatten(1, {routing.groups, -1});
  const Tensor standing = std::get<0>(by_group.topk(2, 2)).sum(2);
  const Tensor dropped = standing.new_ones(standing.sizes(), at::kBool)
                             .scatter(1, best(standing, routing.kept_groups), 0);
  return best(by_group.masked_fill(dropped.unsqueeze(2), -INFINITY).flatten(1), routing.chosen);
}

Tensor weights_of(const Tensor& scores, const Tensor& experts, const Routing& routing) {
  const Tensor chosen = scores.gather(1, experts);
  return (routing.normalizes ? chosen / (chosen.sum(1, /*keepdim=*/true) + 1e-20) : chosen) *
         routing.scale;
}

// `of_log_weights` is the gradient of the weights' logarithms, which is of use even where a weight
// is 0. `of_scores` may be undefined.
Tensor logits_gradient(const Tensor& logits, const Route& taken, Tensor of_log_weights,
                       const Tensor& of_scores) {
  const Routing& routing = taken.routing;
  if (routing.normalizes) {
    const Tensor chosen = logits.gather(1, taken.experts);
    const Tensor shares = (routing.sigmoid ? at::log_sigmoid(chosen) : chosen).softmax(1);
    of_log_weights = of_log_weights - shares * of_log_weights.sum(1, /*keepdim=*/true);
  }
  const Tensor scores = scores_of(logits, routing);
  const Tensor of_logs = logits.new_zeros(logits.sizes()).scatter(1, taken.experts, of_log_weights);
  if (of_scores.defined()) of_logs.addcmul_(of_scores, scores);
  return routing.sigmoid ? of_logs * (-logits).sigmoid()
                         : of_logs - scores * of_logs.sum(1, /*keepdim=*/true);
}

// fp32 [tokens, chosen, 1]
Tensor factors_of(const Route& taken, Weighted weighted) {
  const Tensor weights = taken.weights.unsqueeze(2);
  return weighted == Weighted::yes ? weights : weights.new_ones(weights.sizes());
}

kernels::Route for_kernel(const Route& taken) {
  return {.routing = taken.routing,
          .tokens = taken.scores.size(0),
          .scores = taken.scores.data_ptr<float>(),
          .experts = taken.experts.data_ptr<std::int64_t>(),
          .weights = taken.weights.data_ptr<float>(),
          .rows = taken.rows.data_ptr<std::int64_t>(),
          .ends = taken.ends.data_ptr<std::int64_t>()};
}

kernels::Copies copies(const Route& taken, Weighted weighted, const Tensor& by_token,
                       const Tensor& by_row) {
  return {for_kernel(taken), weighted == Weighted::yes, matrix(by_token), matrix(by_row)};
}

bool kernel_fits(const Routing& routing) {
  return routing.experts <= kernels::kMostExperts &&
         std::max(routing.chosen, routing.groups) <= kernels::kMostChosen;
}

}  // namespace

Route route(const Tensor& logits, const Tensor& choice_bias, const Routing& routing) {
  const std::int64_t tokens = logits.size(0);
  expect_shape(logits, {tokens, routing.experts});
  const at::TensorOptions whole = logits.options().dtype(at::kLong);
  Route taken{.routing = routing,
              .scores = scratch_like(logits),
              .experts = scratch({tokens, routing.chosen}, whole),
              .weights = scratch({tokens, routing.chosen}, logits.options()),
              .rows = scratch({tokens, routing.chosen}, whole),
              .ends = scratch({routing.experts}, whole)};
  dispatch(
      "route", logits, {kernel_fits(routing) && logits.is_contiguous(), fp32_copies(24, logits)},
      [&] {
        taken.scores.copy_(scores_of(logits, routing));
        taken.experts.copy_(
            choose(choice_bias.defined() ? taken.scores + choice_bias : taken.scores, routing));
        taken.weights.copy_(weights_of(taken.scores, taken.experts, routing));
        const auto [sorted, order] = taken.experts.flatten().sort(std::optional(true), 0);
        taken.rows.view(-1).copy_(order.argsort());
        taken.ends.copy_(at::searchsorted(sorted, at::arange(routing.experts, whole),
                                          /*out_int32=*/false, /*right=*/true));
      },
      [&](kernels::Stream stream) {
        kernels::route(floats_if_any(logits), floats_if_any(choice_bias), for_kernel(taken),
                       stream);
      });
  return taken;
}

Tensor route_backward(const Tensor& logits, const Route& taken, const Tensor& gate_gradients,
                      const Tensor& scores_gradient, at::ScalarType type) {
  expect_shape(gate_gradients, {taken.rows.numel(), 1});
  if (scores_gradient.defined()) expect_shape(scores_gradient, logits.sizes());
  Tensor gradient = scratch(logits.sizes(), logits.options().dtype(type));
  dispatch(
      "route", logits, {kernel_fits(taken.routing), fp32_copies(16, logits)},
      [&] {
        gradient.copy_(
            logits_gradient(logits, taken, gate_gradients.take(taken.rows), scores_gradient));
      },
      [&](kernels::Stream stream) {
        kernels::route_backward({for_kernel(taken), floats_if_any(gate_gradients),
                                 floats_if_any(scores_gradient), matrix(gradient)},
                                stream);
      });
  return gradient;
}

Route scaled_by_expert(Route taken, const Tensor& scales) {
  expect_shape(scales, {taken.routing.experts});
  const Tensor weights = std::exchange(taken.weights, scratch_like(taken.weights));
  Tensor chosen = scratch({weights.numel()}, scales.options());
  if (weights.is_meta()) return taken;
  at::index_select_out(chosen, scales, 0, taken.experts.view(-1));
  taken.weights.copy_(chosen.view(weights.sizes())).mul_(weights);
  return taken;
}

Tensor spread(const Tensor& by_token, const Route& taken, Weighted weighted) {
  expect_shape(by_token, {taken.rows.size(0), by_token.size(1)});
  Tensor by_row = scratch({taken.rows.numel(), by_token.size(1)}, by_token.options());
  dispatch(
      "spread", by_token, {packable({by_token}), fp32_copies(4, by_row)},
      [&] {
        const Tensor by_copy = by_token.unsqueeze(1) * factors_of(taken, weighted);
        by_row.index_copy_(0, taken.rows.flatten(), by_copy.flatten(0, 1).to(by_row.dtype()));
      },
      [&](kernels::Stream stream) {
        kernels::spread(copies(taken, weighted, by_token, by_row), stream);
      });
  return by_row;
}

void combine(const Tensor& by_row, const Route& taken, Weighted weighted, const Tensor& by_token,
             double scale) {
  expect_shape(by_row, {taken.rows.numel(), by_token.size(1)});
  expect_shape(by_token, {taken.rows.size(0), by_row.size(1)});
  dispatch(
      "combine", by_row, {packable({by_row, by_token}), fp32_copies(4, by_row)},
      [&] {
        const Tensor by_copy =
            by_row.index_select(0, taken.rows.flatten()).unflatten(0, taken.rows.sizes());
        by_token.copy_((by_copy * factors_of(taken, weighted)).sum(1).mul_(scale));
      },
      [&](kernels::Stream stream) {
        kernels::Copies job = copies(taken, weighted, by_token, by_row);
        job.scale = static_cast<float>(scale);
        kernels::combine(job, stream);
      });
}

void row_dots(const Tensor& left, const Tensor& right, const Tensor& dots) {
  expect_shape(right, left.sizes());
  expect_shape(dots, {left.size(0), 1});
  dispatch(
      "row_dots", left, {packable({left, right}), fp32_copies(3, left)},
      [&] { dots.copy_((left.to(at::kFloat) * right).sum(1, /*keepdim=*/true)); },
      [&](kernels::Stream stream) {
        kernels::row_dots(matrix(left), matrix(right), dots.data_ptr<float>(), stream);
      });
}

}  // namespace ftune::ops
