#include "ops/divergence.hpp"

#include <algorithm>
#include <cmath>

#include "kernels/divergence.hpp"
#include "ops/dispatch.hpp"

namespace ftune::ops {
namespace {

// A chunk of one model's products.
struct Side {
  Tensor products;
  const OutputLayer& layer;

  Tensor log_softmax() const { return to_logits(products, layer).log_softmax(1); }
  Side rows(Tile tile) const { return {tile.of(products), layer}; }
  kernels::Divergence::Logits for_kernel() const {
    return {matrix(products), static_cast<float>(layer.scale), static_cast<float>(layer.cap)};
  }
};

Tensor log_mixture(const Tensor& log_p, const Tensor& log_q, double beta) {
  return (log_p + std::log(beta)).logaddexp(log_q + std::log1p(-beta));
}

Tensor reference(const Side& student, const Side& teacher, double beta) {
  const auto kl = [](const Tensor& from, const Tensor& to) {
    return (from.exp() * (from - to)).sum(1);
  };
  const Tensor log_q = student.log_softmax();
  const Tensor log_p = teacher.log_softmax();
  if (beta == 0) return -kl(log_p, log_q);
  if (beta == 1) return -kl(log_q, log_p);
  const Tensor log_m = log_mixture(log_p, log_q, beta);
  return -(beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m));
}

Tensor reference_backward(const Side& student, const Side& teacher, double beta,
                          const Tensor& by_target) {
  const Tensor all = to_logits(student.products, student.layer);
  const Tensor log_q = all.log_softmax(1);
  const Tensor log_p = teacher.log_softmax();
  const Tensor q = log_q.exp();
  // Each leaves out a multiple of q, which the softmax's backward pass would cancel.
  const Tensor of_log_q = beta == 0   ? log_p.exp()
                          : beta == 1 ? q * (log_p - log_q)
                                      : (1 - beta) * q * (log_mixture(log_p, log_q, beta) - log_q);
  const Tensor of_logits = of_log_q - q * of_log_q.sum(1, /*keepdim=*/true);
  return to_logits_backward(of_logits * by_target.unsqueeze(1), all, student.layer);
}

// Writes `scores`. With `gradients`, then replaces the student's products with their gradient.
void divergence(const Side& student, const Side& teacher, double beta, const Tensor& scores,
                const TokenGradients& gradients, std::int64_t first) {
  const std::int64_t count = scores.size(0);
  dispatch(
      "divergence", student.products, kAllInputs,
      [&] {
        for_each_tile(count, kReferenceRows, [&](Tile tile) {
          tile.of(scores).copy_(reference(student.rows(tile), teacher.rows(tile), beta));
        });
        if (!gradients) return;
        const Tensor by_target = gradients(scores, first);
        for_each_tile(count, kReferenceRows, [&](Tile tile) {
          const Side own = student.rows(tile);
          own.products.copy_(reference_backward(own, teacher.rows(tile), beta, tile.of(by_target)));
        });
      },
      [&](kernels::Stream stream) {
        const Tensor kept = scores.new_empty({count, kernels::Divergence::kKept});
        const kernels::Divergence job{.student = student.for_kernel(),
                                      .teacher = teacher.for_kernel(),
                                      .beta = static_cast<float>(beta),
                                      .scores = scores.data_ptr<float>(),
                                      .kept = kept.data_ptr<float>()};
        kernels::divergence(job, stream);
        if (!gradients) return;
        const Tensor by_target = gradients(scores, first).contiguous();
        expect_shape(by_target, {count});
        kernels::divergence_backward(job, by_target.const_data_ptr<float>(), stream);
      });
}

OutputLayer with_vocabulary(OutputLayer layer, std::int64_t ids) {
  const Tile kept{0, ids};
  layer.weight = kept.of(layer.weight);
  layer.weight_gradient = kept.of(layer.weight_gradient);
  if (layer.adapter) {
    layer.adapter->b = kept.of(layer.adapter->b);
    layer.adapter->b_gradient = kept.of(layer.adapter->b_gradient);
  }
  return layer;
}

}  // namespace

Tensor score_against(const Tensor& hidden, const OutputLayer& layer, const Teaching& teaching,
                     std::int64_t chunk, const TokenGradients& gradients) {
  const std::int64_t count = hidden.size(0);
  expect_shape(hidden, {count, layer.weight.size(1)});
  expect_shape(teaching.hidden, {count, teaching.layer.weight.size(1)});
  const std::int64_t ids = std::min(layer.weight.size(0), teaching.layer.weight.size(0));
  const OutputLayer student_layer = with_vocabulary(layer, ids);
  const OutputLayer teacher_layer = with_vocabulary(teaching.layer, ids);

  Tensor scores = hidden.new_empty({count}, at::kFloat);
  for_each_tile(count, chunk, [&](Tile tile) {
    const Side teacher{new_products(tile.of(teaching.hidden), teacher_layer), teacher_layer};
    const Side student{new_products(tile.of(hidden), student_layer), student_layer};
    output_products(teacher.products, tile.of(teaching.hidden), teacher_layer);
    const Tensor low_rank = output_products(student.products, tile.of(hidden), student_layer);
    divergence(student, teacher, teaching.beta, tile.of(scores), gradients, tile.first);
    if (gradients) products_backward(student.products, tile.of(hidden), low_rank, student_layer);
  });
  return scores;
}

}  // namespace ftune::ops
