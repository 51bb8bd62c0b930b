#include "ops/mamba.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include <ATen/ops/cat.h>
#include <ATen/ops/einsum.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/softplus.h>

#include "ops/dispatch.hpp"
#include "ops/norm.hpp"

namespace ftune::ops {
namespace {

constexpr std::int64_t kChunk = 32;

std::vector<Tensor> listed(const MambaWeights& weights) {
  return {weights.filter,   weights.filter_bias, weights.step_bias,
          weights.log_rate, weights.skip,        weights.norm};
}

MambaWeights in_fp32(std::vector<Tensor> list) {
  for (Tensor& tensor : list) {
    if (tensor.defined()) tensor = tensor.to(at::kFloat);
  }
  return {list[0], list[1], list[2], list[3], list[4], list[5]};
}

// Takes sequences of one length further. In einsum's letters: b sequences, i and j tokens, g
// groups, h heads of a group, p a head's elements, n the state's.
class Reference {
 public:
  Reference(const MambaShape& shape, MambaWeights weights, const Tensor& memories)
      : shape_(shape), weights_(std::move(weights)) {
    const std::int64_t past = (shape.taps - 1) * shape.channels();
    inputs_ = memories.slice(1, 0, past).unflatten(1, {shape.taps - 1, shape.channels()});
    state_ =
        memories.slice(1, past).unflatten(1, {shape.groups, -1, shape.head_size, shape.state_size});
  }

  // [sequences, tokens, inputs] → [sequences, tokens, outputs]
  Tensor run(const Tensor& input) {
    const auto parts =
        input.to(at::kFloat)
            .split_with_sizes({shape_.outputs(), shape_.channels(), shape_.heads}, 2);
    const Tensor mixed = convolve(parts[1]);
    const double most = std::min<double>(shape_.most_step, std::numeric_limits<float>::max());
    const Tensor steps = at::softplus(parts[2] + weights_.step_bias).clamp(shape_.least_step, most);
    std::vector<Tensor> chunks;
    for (std::int64_t first = 0; first < input.size(1); first += kChunk)
      chunks.push_back(
          scan(mixed.slice(1, first, first + kChunk), steps.slice(1, first, first + kChunk)));
    const Tensor gated = at::cat(chunks, 1) * at::silu(parts[0]);
    return rms_norm_reference(by_group(gated), by_group(weights_.norm), {.epsilon = shape_.epsilon})
        .flatten(2);
  }

  Tensor memories() const { return at::cat({inputs_.flatten(1), state_.flatten(1)}, 1); }

 private:
  Tensor by_group(const Tensor& tensor) const { return tensor.unflatten(-1, {shape_.groups, -1}); }

  Tensor convolve(const Tensor& input) {
    const std::int64_t tokens = input.size(1);
    const Tensor all = at::cat({inputs_, input}, 1);
    inputs_ = all.slice(1, tokens);
    Tensor sum = weights_.filter_bias.defined() ? weights_.filter_bias : all.new_zeros({});
    for (std::int64_t tap = 0; tap < shape_.taps; ++tap)
      sum = sum + all.narrow(1, tap, tokens) * weights_.filter.select(2, tap).squeeze(1);
    return at::silu(sum);
  }

  // Within a chunk the recurrence is a masked product; only the state crosses to the next.
  Tensor scan(const Tensor& mixed, const Tensor& steps) {
    const std::int64_t shared = shape_.groups * shape_.state_size;
    const auto parts = mixed.split_with_sizes({shape_.outputs(), shared, shared}, 2);
    const Tensor x = parts[0].unflatten(2, {shape_.groups, -1, shape_.head_size});
    const Tensor b = by_group(parts[1]);
    const Tensor c = by_group(parts[2]);
    const Tensor added = x * by_group(steps).unsqueeze(-1);

    const Tensor decay = by_group((steps * -weights_.log_rate.exp()).cumsum(1));  // A logarithm.
    const Tensor later = x.new_ones({x.size(1), x.size(1)}, at::kBool).triu(1);
    const Tensor by_token = decay.permute({0, 2, 3, 1});
    const Tensor between =
        (by_token.unsqueeze(-1) - by_token.unsqueeze(-2)).masked_fill(later, -INFINITY).exp();
    const Tensor reach = at::einsum("bign,bjgn->bgij", {c, b}).unsqueeze(2) * between;
    const Tensor y = at::einsum("bghij,bjghp->bighp", {reach, added}) +
                     at::einsum("bign,bghpn->bighp", {c, state_}) * decay.exp().unsqueeze(-1) +
                     x * by_group(weights_.skip).unsqueeze(-1);

    const Tensor whole = decay.select(1, -1);
    const Tensor left = (whole.unsqueeze(1) - decay).exp().unsqueeze(-1);
    state_ = state_ * whole.exp().unsqueeze(-1).unsqueeze(-1) +
             at::einsum("bjgn,bjghp->bghpn", {b, added * left});
    return y.flatten(2);
  }

  MambaShape shape_;
  MambaWeights weights_;
  Tensor inputs_;  // [b, taps − 1, channels]
  Tensor state_;   // [b, g, h, p, n]
};

// A segment that has a parent goes through the parent's rows again, as its keys list them.
Tensor reference(const Tensor& input, const MambaShape& shape, const MambaWeights& weights,
                 const Batch& batch, const Memories& memories = {}) {
  const Segments& keys = batch.keys;
  const Tensor all = keys.sources.defined() ? input.index_select(0, keys.sources) : input;
  std::vector<Tensor> outputs;
  for (std::int64_t i = 0; i + 1 < std::ssize(keys.starts); ++i) {
    Reference sequence(shape, weights, input.new_zeros({1, shape.remembered()}, at::kFloat));
    const Tensor output =
        sequence.run(all.slice(0, keys.starts[i], keys.starts[i + 1]).unsqueeze(0));
    outputs.push_back(output[0].slice(0, batch.rows.starts[i] - batch.rows.starts[i + 1]));
    if (memories.all.defined())
      memories.all.index_copy_(0, memories.slots.narrow(0, i, 1), sequence.memories());
  }
  return at::cat(outputs);
}

}  // namespace

void mamba(const Tensor& input, const Mamba& mixer, const Batch& batch, const Tensor& output,
           const Memories& memories) {
  expect_shape(input, {batch.tokens(), mixer.shape.inputs()});
  expect_shape(output, {batch.tokens(), mixer.shape.outputs()});
  without_kernel("mamba", input, [&] {
    output.copy_(reference(input, mixer.shape, in_fp32(listed(mixer.weights)), batch, memories));
  });
}

Tensor mamba_backward(const Tensor& input, const Mamba& mixer, const Batch& batch,
                      const Tensor& output_gradient) {
  expect_shape(output_gradient, {batch.tokens(), mixer.shape.outputs()});
  Tensor input_gradient = scratch_like(input);
  without_kernel("mamba", input, [&] {
    std::vector<Tensor> inputs = listed(mixer.weights);
    inputs.push_back(input);
    const auto found = pull_back(
        [&](const auto& in) { return reference(in.back(), mixer.shape, in_fp32(in), batch); },
        inputs, output_gradient);
    input_gradient.copy_(found.back());
    const std::vector<Tensor> sums = listed(mixer.gradients);
    for (std::size_t i = 0; i < sums.size(); ++i) {
      if (sums[i].defined()) sums[i].add_(found[i]);
    }
  });
  return input_gradient;
}

void mamba_step(const Tensor& input, const Mamba& mixer, const Memories& memories,
                const Tensor& output) {
  expect_shape(input, {memories.slots.size(0), mixer.shape.inputs()});
  without_kernel("mamba", input, [&] {
    Reference sequences(mixer.shape, in_fp32(listed(mixer.weights)),
                        memories.all.index_select(0, memories.slots));
    output.copy_(sequences.run(input.unsqueeze(1)).squeeze(1));
    memories.all.index_copy_(0, memories.slots, sequences.memories());
  });
}

}  // namespace ftune::ops
