#include "ops/hyper_connection.hpp"

#include "kernels/hyper_connection.hpp"
#include "ops/dispatch.hpp"

namespace ftune::ops {
namespace {

Tensor mix_reference(const Tensor& normed, const Tensor& gates, std::int64_t width) {
  return (normed.to(at::kFloat) * gates.to(at::kFloat).sigmoid()).unflatten(1, {-1, width}).mean(1);
}

Tensor injection_reference(const Tensor& branch, const Tensor& logits) {
  return (2 * logits.sigmoid().unsqueeze(2) * branch.to(at::kFloat).unsqueeze(1)).flatten(1);
}

}  // namespace

void mix_streams(const Tensor& normed, const Tensor& gates, const Tensor& mixed) {
  expect_shape(gates, normed.sizes());
  dispatch(
      "mix_streams", normed, {packable({normed, gates, mixed}), fp32_copies(5, normed)},
      [&] { mixed.copy_(mix_reference(normed, gates, mixed.size(1))); },
      [&](kernels::Stream stream) {
        kernels::mix_streams({matrix(normed), matrix(gates), matrix(mixed)}, stream);
      });
}

void mix_streams_backward(const Tensor& normed, const Tensor& gates,
                          const MixGradients& gradients) {
  const Tensor& of_mixed = gradients.of_mixed;
  const Tensor& of_normed = gradients.of_normed;
  const Tensor& of_gates = gradients.of_gates;
  for (const Tensor& other : {gates, of_normed, of_gates}) expect_shape(other, normed.sizes());
  dispatch(
      "mix_streams", normed,
      {packable({normed, gates, of_mixed, of_normed, of_gates}), fp32_copies(10, normed)},
      [&] {
        const std::int64_t streams = normed.size(1) / of_mixed.size(1);
        const Tensor open = gates.to(at::kFloat).sigmoid();
        const Tensor passed = (of_mixed.to(at::kFloat) / streams).repeat({1, streams}) * open;
        of_gates.copy_(passed * normed * (1 - open));
        of_normed.copy_(passed);
      },
      [&](kernels::Stream stream) {
        kernels::mix_streams_backward({{matrix(normed), matrix(gates), matrix(of_mixed)},
                                       matrix(of_normed),
                                       matrix(of_gates)},
                                      stream);
      });
}

Tensor inject(const Tensor& streams, const Tensor& branch, const Tensor& logits) {
  expect_shape(streams, {branch.size(0), logits.size(1) * branch.size(1)});
  Tensor output = scratch_like(streams);
  dispatch(
      "inject", streams, {packable({streams, branch}), fp32_copies(4, streams)},
      [&] { output.copy_(injection_reference(branch, logits) + streams); },
      [&](kernels::Stream stream) {
        kernels::inject({matrix(streams), matrix(branch), matrix(logits), matrix(output)}, stream);
      });
  return output;
}

void inject_backward(const Tensor& branch, const Tensor& logits, const InjectGradients& gradients) {
  const Tensor& of_streams = gradients.of_streams;
  expect_shape(of_streams, {branch.size(0), logits.size(1) * branch.size(1)});
  expect_shape(gradients.of_branch, branch.sizes());
  expect_shape(gradients.of_logits, logits.sizes());
  dispatch(
      "inject", branch,
      {packable({branch, of_streams, gradients.of_branch}), fp32_copies(6, of_streams)},
      [&] {
        const Tensor open = logits.to(at::kFloat).sigmoid();
        const Tensor passed = 2 * open.unsqueeze(2) * of_streams.unflatten(1, {open.size(1), -1});
        gradients.of_logits.copy_((passed * branch.unsqueeze(1)).sum(2) * (1 - open));
        gradients.of_branch.copy_(passed.sum(1));
      },
      [&](kernels::Stream stream) {
        kernels::inject_backward({matrix(of_streams), matrix(branch), matrix(logits),
                                  matrix(gradients.of_branch), matrix(gradients.of_logits)},
                                 stream);
      });
}

}  // namespace ftune::ops
