#include "ops/short_convolution.hpp"

#include "kernels/short_convolution.hpp"
#include "ops/dispatch.hpp"

namespace ftune::ops {
namespace {

RecurrentReference reference(const ShortConvolution& mixer) {
  const auto advance = [](const std::vector<Tensor>& weights, const Tensor& input, Tensor& states) {
    const std::vector<Tensor> thirds = input.chunk(3, 2);
    Tensor past = states.unflatten(1, {-1, thirds[0].size(2)});
    const Tensor convolved =
        convolve_reference(thirds[0] * thirds[2], weights[0], weights[1], past);
    states = past.flatten(1);
    return thirds[1] * convolved;
  };
  return {mixer.state_elements(), {mixer.filter, mixer.bias}, advance};
}

Coverage coverage(const ShortConvolution& mixer, std::int64_t keys,
                  std::initializer_list<Tensor> matrices) {
  const std::int64_t floats =
      keys * mixer.width() * (24 + 4 * mixer.taps()) + 8 * mixer.filter.numel();
  return {mixer.has_kernels() && packable(matrices), floats * std::int64_t{sizeof(float)}};
}

kernels::ShortConvolution job(const Tensor& input, const ShortConvolution& mixer,
                              const Batch* batch, const Tensor& output,
                              const RecurrentStates& states) {
  kernels::ShortConvolution job{
      .sizes = {static_cast<int>(mixer.width()), static_cast<int>(mixer.taps())},
      .weights = {mixer.filter.const_data_ptr(), matrix(mixer.bias).data}};
  job.input = matrix(input);
  job.output = matrix(output);
  if (batch != nullptr) job.convolved.rows = batch->keys.starts.back();
  add_sequences(job, batch, states);
  return job;
}

}  // namespace

void short_convolution(const Tensor& input, const ShortConvolution& mixer, const Batch& batch,
                       const Tensor& output, const RecurrentStates& states) {
  expect_shape(input, {batch.tokens(), 3 * mixer.width()});
  expect_shape(output, {batch.tokens(), mixer.width()});
  dispatch(
      "short_convolution", input, coverage(mixer, batch.keys.starts.back(), {input, output}),
      [&] { output.copy_(reference(mixer).forward(input, batch, states)); },
      [&](kernels::Stream stream) {
        kernels::short_convolution(job(input, mixer, &batch, output, states), stream);
      });
}

void short_convolution_backward(const Tensor& input, const ShortConvolution& mixer,
                                const Batch& batch, const MixerGradients& gradients,
                                const Tensor& output) {
  expect_shape(gradients.of_output, {batch.tokens(), mixer.width()});
  expect_shape(gradients.of_input, input.sizes());
  const std::int64_t keys = batch.keys.starts.back();
  const KeyGradient key_gradient(gradients.of_input, batch.keys.sources);
  const std::vector sums{mixer.filter_gradient, mixer.bias_gradient};
  const std::int64_t rows = convolution_partial_rows(keys);
  std::vector<Tensor> partials(sums.size());
  for (std::size_t i = 0; i < sums.size(); ++i) {
    if (sums[i].defined()) partials[i] = scratch({rows, sums[i].numel()}, sums[i].options());
  }
  dispatch(
      "short_convolution", input,
      coverage(mixer, keys, {input, output, gradients.of_output, gradients.of_input}),
      [&] { reference(mixer).backward(input, batch, gradients, sums, output); },
      [&](kernels::Stream stream) {
        kernels::ShortConvolutionBackward backward{job(input, mixer, &batch, output, {})};
        backward.output_gradient = matrix(gradients.of_output);
        backward.key_gradient = matrix(key_gradient.by_key());
        backward.partials = {static_cast<float*>(matrix(partials[0]).data),
                             static_cast<float*>(matrix(partials[1]).data)};
        backward.partial_rows = static_cast<int>(rows);
        kernels::short_convolution_backward(backward, stream);
        key_gradient.sum_by_source();
        for (std::size_t i = 0; i < sums.size(); ++i) {
          if (sums[i].defined()) add_partials(sums[i].view(-1), partials[i]);
        }
      });
}

void short_convolution_step(const Tensor& input, const ShortConvolution& mixer,
                            const RecurrentStates& states, const Tensor& output) {
  expect_shape(input, {states.slots.size(0), 3 * mixer.width()});
  expect_shape(output, {input.size(0), mixer.width()});
  dispatch(
      "short_convolution", input, coverage(mixer, input.size(0), {input, output}),
      [&] { output.copy_(reference(mixer).step(input, states)); },
      [&](kernels::Stream stream) {
        kernels::short_convolution_step(job(input, mixer, nullptr, output, states), stream);
      });
}

}  // namespace ftune::ops
