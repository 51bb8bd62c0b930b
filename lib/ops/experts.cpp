#include "ops/experts.hpp"

#include <cmath>
#include <utility>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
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

Tensor weighted_sum(const Tensor& rows, const Tensor& weights, const Route& taken) {
  const Tensor copies = rows.index_select(0, taken.copies.flatten()).to(at::kFloat);
  return (copies.unflatten(0, weights.sizes()) * weights.unsqueeze(2)).sum(1);
}

void for_each_expert(const Route& taken, const std::function<void(std::int64_t, Tile)>& visit) {
  const Tensor ends = taken.ends.cpu();
  std::int64_t first = 0;
  for (std::int64_t expert = 0; expert < ends.size(0); ++expert) {
    const std::int64_t end = ends.const_data_ptr<std::int64_t>()[expert];
    if (end > first) visit(expert, {first, end - first});
    first = end;
  }
}

}  // namespace

Route route(const Tensor& logits, const Tensor& choice_bias, const Routing& routing) {
  const std::int64_t tokens = logits.size(0);
  expect_shape(logits, {tokens, routing.experts});
  const at::TensorOptions whole = logits.options().dtype(at::kLong);
  Route taken{.scores = scratch_like(logits),
              .experts = scratch({tokens, routing.chosen}, whole),
              .weights = scratch({tokens, routing.chosen}, logits.options()),
              .copies = scratch({tokens, routing.chosen}, whole),
              .tokens = scratch({tokens * routing.chosen}, whole),
              .ends = scratch({routing.experts}, whole)};
  without_kernel("route", logits, [&] {
    taken.scores.copy_(scores_of(logits, routing));
    taken.experts.copy_(
        choose(choice_bias.defined() ? taken.scores + choice_bias : taken.scores, routing));
    taken.weights.copy_(weights_of(taken.scores, taken.experts, routing));
    const auto [sorted, order] = taken.experts.flatten().sort(std::optional(true), 0);
    taken.copies.view(-1).copy_(order.argsort());
    taken.tokens.copy_(order.floor_divide(routing.chosen));
    taken.ends.copy_(at::searchsorted(sorted, at::arange(routing.experts, whole),
                                      /*out_int32=*/false, /*right=*/true));
  });
  return taken;
}

Tensor route_backward(const Tensor& logits, const Routing& routing, const Route& taken,
                      const Tensor& weights_gradient, const Tensor& scores_gradient,
                      at::ScalarType type) {
  expect_shape(weights_gradient, taken.weights.sizes());
  Tensor gradient = scratch(logits.sizes(), logits.options().dtype(type));
  without_kernel("route", logits, [&] {
    const auto forward = [&](const auto& in) {
      const Tensor scores = scores_of(in[0], routing);
      const Tensor weights = weights_of(scores, taken.experts, routing);
      return scores_gradient.defined() ? at::cat({weights, scores}, 1) : weights;
    };
    const Tensor given = scores_gradient.defined() ? at::cat({weights_gradient, scores_gradient}, 1)
                                                   : weights_gradient;
    gradient.copy_(pull_back(forward, {logits}, given)[0]);
  });
  return gradient;
}

Tensor combine(const Tensor& rows, const Route& taken) {
  expect_shape(rows, {taken.tokens.size(0), rows.size(1)});
  Tensor sums = scratch({taken.weights.size(0), rows.size(1)}, rows.options());
  without_kernel("combine", rows, [&] { sums.copy_(weighted_sum(rows, taken.weights, taken)); });
  return sums;
}

CombineGradients combine_backward(const Tensor& rows, const Route& taken, const Tensor& gradient) {
  expect_shape(gradient, {taken.weights.size(0), rows.size(1)});
  CombineGradients gradients{scratch_like(rows), scratch_like(taken.weights)};
  without_kernel("combine", rows, [&] {
    const auto found = pull_back([&](const auto& in) { return weighted_sum(in[0], in[1], taken); },
                                 {rows, taken.weights}, gradient);
    gradients.rows.copy_(found[0]);
    gradients.weights.copy_(found[1]);
  });
  return gradients;
}

void grouped_matmul(const Tensor& output, const Tensor& left, const Tensor& right,
                    const Route& taken, Blend blend, std::int64_t first) {
  expect_shape(left, {taken.tokens.size(0), right.size(1)});
  expect_shape(right, {right.size(0), left.size(1), output.size(1)});
  without_kernel("grouped_matmul", output, [&] {
    for_each_expert(taken, [&](std::int64_t expert, Tile rows) {
      if (expert < first || expert >= first + right.size(0)) return;
      rows.of(output).addmm_(rows.of(left), right[expert - first], blend.keep, blend.scale);
    });
  });
}

void add_grouped_outer(const Tensor& sums, const Tensor& by_output, const Tensor& by_input,
                       const Route& taken) {
  expect_shape(sums, {taken.ends.size(0), by_output.size(1), by_input.size(1)});
  without_kernel("grouped_matmul", sums, [&] {
    for_each_expert(taken, [&](std::int64_t expert, Tile rows) {
      sums[expert].addmm_(rows.of(by_output).to(at::kFloat).t(), rows.of(by_input).to(at::kFloat));
    });
  });
}

}  // namespace ftune::ops
