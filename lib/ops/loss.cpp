#include "ops/loss.hpp"

#include "kernels/cross_entropy.hpp"
#include "ops/dispatch.hpp"
#include "ops/gradient_sum.hpp"
#include "ops/matmul.hpp"
#include "ops/token_rows.hpp"

namespace ftune::ops {
namespace {

Tensor reference(const Tensor& products, const OutputLayer& layer, const Tensor& targets) {
  return to_logits(products, layer).log_softmax(1).gather(1, targets.unsqueeze(1)).squeeze(1);
}

Tensor reference_backward(const Tensor& products, const OutputLayer& layer, const Tensor& targets,
                          const Tensor& by_target) {
  const Tensor all = to_logits(products, layer);
  const Tensor by_row = by_target.unsqueeze(1);
  return to_logits_backward(
      all.softmax(1).mul_(-by_row).scatter_add_(1, targets.unsqueeze(1), by_row), all, layer);
}

// Writes `log_probabilities`. With `gradients`, then replaces `products` with their gradient.
void cross_entropy(const Tensor& products, const OutputLayer& layer, const Tensor& targets,
                   const Tensor& log_probabilities, const TokenGradients& gradients,
                   std::int64_t first) {
  dispatch(
      "cross_entropy", products, kAllInputs,
      [&] {
        for_each_tile(targets.size(0), kReferenceRows, [&](Tile tile) {
          tile.of(log_probabilities).copy_(reference(tile.of(products), layer, tile.of(targets)));
        });
        if (!gradients) return;
        const Tensor by_target = gradients(log_probabilities, first);
        for_each_tile(targets.size(0), kReferenceRows, [&](Tile tile) {
          const Tensor own = tile.of(products);
          own.copy_(reference_backward(own, layer, tile.of(targets), tile.of(by_target)));
        });
      },
      [&](kernels::Stream stream) {
        const Tensor normalizers = log_probabilities.new_empty(log_probabilities.sizes());
        const kernels::CrossEntropy job{.products = matrix(products),
                                        .scale = static_cast<float>(layer.scale),
                                        .cap = static_cast<float>(layer.cap),
                                        .targets = targets.const_data_ptr<std::int64_t>(),
                                        .log_probabilities = log_probabilities.data_ptr<float>(),
                                        .log_sum_exp = normalizers.data_ptr<float>()};
        kernels::log_probabilities(job, stream);
        if (!gradients) return;
        const Tensor by_target = gradients(log_probabilities, first).contiguous();
        expect_shape(by_target, targets.sizes());
        kernels::log_probabilities_backward(job, by_target.const_data_ptr<float>(), stream);
      });
}

}  // namespace

Tensor to_logits(const Tensor& products, const OutputLayer& layer) {
  const Tensor scaled = products.to(at::kFloat) * layer.scale;
  return layer.cap > 0 ? (scaled / layer.cap).tanh() * layer.cap : scaled;
}

Tensor to_logits_backward(Tensor gradient, const Tensor& logits, const OutputLayer& layer) {
  if (layer.cap > 0) gradient.mul_(1 - (logits / layer.cap).square());
  if (layer.scale != 1) gradient.mul_(layer.scale);
  return gradient;
}

// Rows are padded, because a vocabulary can have any size.
Tensor new_products(const Tensor& hidden, const OutputLayer& layer) {
  const std::int64_t vocabulary = layer.weight.size(0);
  const std::int64_t stride = round_up(vocabulary, row_alignment(hidden.options()));
  return scratch({hidden.size(0), stride}, hidden.options()).narrow(1, 0, vocabulary);
}

void products_backward(const Tensor& gradient, const Tensor& hidden, const Tensor& low_rank,
                       const OutputLayer& layer) {
  const auto accumulate = [](const Tensor& sum, const Tensor& by_output, const Tensor& by_input) {
    if (sum.defined()) matmul(sum, by_output.t(), by_input, {.keep = 1});
  };
  if (layer.weight_gradient.defined())
    add_product({layer.weight_gradient, layer.weight_additions}, gradient.t(), hidden);
  add_head_gradient(layer.rows, gradient, hidden);
  if (const auto& adapter = layer.adapter) {
    accumulate(adapter->b_gradient, gradient, low_rank);
    matmul(low_rank, gradient, adapter->b, {.scale = adapter->scale});
    accumulate(adapter->a_gradient, low_rank, hidden);
  }
  matmul(hidden, gradient, layer.weight);
  if (layer.adapter) matmul(hidden, low_rank, layer.adapter->a, {.keep = 1});
}

Tensor output_products(const Tensor& products, const Tensor& hidden, const OutputLayer& layer) {
  matmul(products, hidden, layer.weight.t());
  if (!layer.adapter) return {};
  const OutputAdapter& adapter = *layer.adapter;
  Tensor low_rank = scratch({hidden.size(0), adapter.a.size(0)}, hidden.options());
  matmul(low_rank, hidden, adapter.a.t(), {.scale = adapter.scale});
  matmul(products, low_rank, adapter.b.t(), {.keep = 1});
  return low_rank;
}

Tensor score(const Tensor& hidden, const OutputLayer& layer, const Tensor& targets,
             std::int64_t chunk, const TokenGradients& gradients) {
  const std::int64_t count = targets.size(0);
  expect_shape(hidden, {count, layer.weight.size(1)});
  Tensor log_probabilities = hidden.new_empty({count}, at::kFloat);
  for_each_tile(count, chunk, [&](Tile tile) {
    const Tensor products = new_products(tile.of(hidden), layer);
    const Tensor low_rank = output_products(products, tile.of(hidden), layer);
    cross_entropy(products, layer, tile.of(targets), tile.of(log_probabilities), gradients,
                  tile.first);
    if (gradients) products_backward(products, tile.of(hidden), low_rank, layer);
  });
  return log_probabilities;
}

Tensor logits(const Tensor& hidden, const OutputLayer& layer) {
  const Tensor products = new_products(hidden, layer);
  output_products(products, hidden, layer);
  return to_logits(products, layer);
}

}  // namespace ftune::ops
