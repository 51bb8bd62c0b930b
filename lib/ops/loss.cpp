#include "ops/loss.hpp"

#include "kernels/cross_entropy.hpp"
#include "ops/dispatch.hpp"
#include "ops/matmul.hpp"

namespace ftune::ops {
namespace {

Tensor to_logits(const Tensor& products, const OutputLayer& layer) {
  const Tensor scaled = products.to(at::kFloat) * layer.scale;
  return layer.cap > 0 ? (scaled / layer.cap).tanh() * layer.cap : scaled;
}

Tensor reference(const Tensor& products, const OutputLayer& layer, const Tensor& targets) {
  return to_logits(products, layer).log_softmax(1).gather(1, targets.unsqueeze(1)).squeeze(1);
}

// Rows are padded, because a vocabulary can have any size.
Tensor multiply(const Tensor& hidden, const OutputLayer& layer) {
  const std::int64_t vocabulary = layer.weight.size(0);
  const std::int64_t stride = round_up(vocabulary, row_alignment(hidden.options()));
  Tensor products = scratch({hidden.size(0), stride}, hidden.options()).narrow(1, 0, vocabulary);
  matmul(products, hidden, layer.weight.t());
  return products;
}

// Writes `log_probabilities`. With `slopes`, then replaces `products` with their gradient.
void cross_entropy(const Tensor& products, const OutputLayer& layer, const Tensor& targets,
                   const Tensor& log_probabilities, const Slopes& slopes, std::int64_t first) {
  dispatch(
      "cross_entropy", products, true,
      [&] {
        log_probabilities.copy_(reference(products, layer, targets));
        if (!slopes) return;
        const auto forward = [&](const auto& in) { return reference(in[0], layer, targets); };
        products.copy_(pull_back(forward, {products}, slopes(log_probabilities, first))[0]);
      },
      [&](kernels::Stream stream) {
        const Tensor normalizers = log_probabilities.new_empty(log_probabilities.sizes());
        const kernels::CrossEntropy job{.products = matrix(products),
                                        .scale = static_cast<float>(layer.scale),
                                        .cap = static_cast<float>(layer.cap),
                                        .targets = targets.const_data_ptr<std::int64_t>(),
                                        .log_probabilities = log_probabilities.data_ptr<float>(),
                                        .log_normalizers = normalizers.data_ptr<float>()};
        kernels::log_probabilities(job, stream);
        if (!slopes) return;
        const Tensor by_target = slopes(log_probabilities, first).contiguous();
        expect_shape(by_target, targets.sizes());
        kernels::log_probabilities_backward(job, by_target.const_data_ptr<float>(), stream);
      });
}

}  // namespace

Tensor score(const Tensor& hidden, const OutputLayer& layer, const Tensor& targets,
             std::int64_t chunk, const Slopes& slopes) {
  const std::int64_t count = targets.size(0);
  expect_shape(hidden, {count, layer.weight.size(1)});
  Tensor log_probabilities = hidden.new_empty({count}, at::kFloat);
  for_each_tile(count, chunk, [&](Tile tile) {
    const Tensor products = multiply(tile.of(hidden), layer);
    cross_entropy(products, layer, tile.of(targets), tile.of(log_probabilities), slopes,
                  tile.first);
    if (!slopes) return;
    if (layer.weight_gradient.defined()) {
      matmul(layer.weight_gradient, products.t(), tile.of(hidden), {.keep = 1});
    }
    matmul(tile.of(hidden), products, layer.weight);
  });
  return log_probabilities;
}

Tensor logits(const Tensor& hidden, const OutputLayer& layer) {
  return to_logits(multiply(hidden, layer), layer);
}

}  // namespace ftune::ops
