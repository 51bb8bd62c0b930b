#include "ops/recurrent.hpp"

#include <algorithm>

#include <ATen/ops/cat.h>

#include "ops/dispatch.hpp"
#include "ops/rows.hpp"

namespace ftune::ops {
namespace {

std::vector<Tensor> in_fp32(std::vector<Tensor> list) {
  for (Tensor& tensor : list) {
    if (tensor.defined()) tensor = tensor.to(at::kFloat);
  }
  return list;
}

}  // namespace

// A segment that has a parent goes through the parent's rows again, as its keys list them.
Tensor RecurrentReference::forward(const Tensor& input, const Batch& batch,
                                   const RecurrentStates& states) const {
  const Segments& keys = batch.keys;
  const Tensor all = keys.sources.defined() ? input.index_select(0, keys.sources) : input;
  const std::vector<Tensor> exact = in_fp32(weights);
  std::vector<Tensor> outputs;
  for (std::int64_t i = 0; i + 1 < std::ssize(keys.starts); ++i) {
    const Tensor own = all.slice(0, keys.starts[i], keys.starts[i + 1]).unsqueeze(0);
    Tensor state = input.new_zeros({1, state_elements}, at::kFloat);
    const Tensor output = advance(exact, own.to(at::kFloat), state);
    outputs.push_back(output[0].slice(0, batch.rows.starts[i] - batch.rows.starts[i + 1]));
    if (states.all.defined()) states.all.index_copy_(0, states.slots.narrow(0, i, 1), state);
  }
  return at::cat(outputs);
}

void RecurrentReference::backward(const Tensor& input, const Batch& batch,
                                  const MixerGradients& gradients,
                                  const std::vector<Tensor>& weight_gradients,
                                  const Tensor& output) const {
  std::vector<Tensor> inputs = weights;
  inputs.push_back(input);
  const auto recorded = [&](const std::vector<Tensor>& in) {
    const RecurrentReference mixer{state_elements, {in.begin(), in.end() - 1}, advance};
    Tensor result = mixer.forward(in.back(), batch, {});
    if (output.defined()) output.copy_(result.detach());
    return result;
  };
  const auto found = vjp(recorded, inputs, gradients.of_output);
  gradients.of_input.copy_(found.back());
  for (std::size_t i = 0; i < weight_gradients.size(); ++i) {
    if (weight_gradients[i].defined()) weight_gradients[i].add_(found[i]);
  }
}

Tensor RecurrentReference::step(const Tensor& input, const RecurrentStates& states) const {
  Tensor own = states.all.index_select(0, states.slots);
  const Tensor output = advance(in_fp32(weights), input.unsqueeze(1).to(at::kFloat), own);
  states.all.index_copy_(0, states.slots, own);
  return output.squeeze(1);
}

Tensor convolve_reference(const Tensor& input, const Tensor& filter, const Tensor& bias,
                          Tensor& past) {
  const std::int64_t tokens = input.size(1);
  const Tensor all = at::cat({past, input}, 1);
  past = all.slice(1, tokens);
  Tensor sum = bias.defined() ? bias : all.new_zeros({});
  for (std::int64_t tap = 0; tap < filter.size(2); ++tap)
    sum = sum + all.narrow(1, tap, tokens) * filter.select(2, tap).squeeze(1);
  return sum;
}

void add_sequences(kernels::Recurrent& job, const Batch* batch, const RecurrentStates& states) {
  job.recurrent_states = matrix(states.all);
  if (states.all.defined()) job.slots = states.slots.const_data_ptr<std::int64_t>();
  if (batch == nullptr) return;
  const Segments& keys = batch->keys;
  job.segments = static_cast<int>(keys.starts.size() - 1);
  job.row_starts = batch->rows.device_starts.const_data_ptr<std::int32_t>();
  job.key_starts = keys.device_starts.const_data_ptr<std::int32_t>();
  if (keys.sources.defined()) job.sources = keys.sources.const_data_ptr<std::int64_t>();
}

KeyGradient::KeyGradient(const Tensor& by_row, const Tensor& sources)
    : by_row_(by_row), sources_(sources), by_key_(by_row) {
  if (!sources.defined()) return;
  const std::int64_t width = round_up(by_row.size(1), kernels::kPack);
  by_key_ = scratch({sources.size(0), width}, by_row.options());
  sums_ = scratch({by_row.size(0), width}, by_row.options().dtype(at::kFloat));
}

void KeyGradient::sum_by_source() const {
  if (!sources_.defined()) return;
  add_rows(sums_.zero_(), sources_, by_key_);
  by_row_.copy_(sums_.narrow(1, 0, by_row_.size(1)));
}

std::int64_t convolution_partial_rows(std::int64_t keys) {
  constexpr std::int64_t kKeysInEach = 16;
  constexpr std::int64_t kMost = 256;
  return std::min(keys / kKeysInEach + 1, kMost);
}

}  // namespace ftune::ops
