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

#include "kernels/mamba.hpp"
#include "ops/dispatch.hpp"
#include "ops/norm.hpp"

namespace ftune::ops {
namespace {

constexpr std::int64_t kChunk = 32;  // The reference's.

double dt_max(const MambaShape& shape) {
  return std::min<double>(shape.dt_max, std::numeric_limits<float>::max());
}

std::vector<Tensor> listed(const MambaWeights& weights) {
  return {weights.filter, weights.filter_bias, weights.dt_bias,
          weights.a_log,  weights.skip,        weights.norm};
}

// Takes sequences of one length further. In einsum's letters: b sequences, i and j tokens, g
// groups, h heads of a group, p a head's elements, n the state's.
class Reference {
 public:
  Reference(const MambaShape& shape, MambaWeights weights, const Tensor& states)
      : shape_(shape), weights_(std::move(weights)) {
    const std::int64_t past = (shape.taps - 1) * shape.channels();
    inputs_ = states.slice(1, 0, past).unflatten(1, {shape.taps - 1, shape.channels()});
    state_ =
        states.slice(1, past).unflatten(1, {shape.groups, -1, shape.head_size, shape.state_size});
  }

  // [sequences, tokens, inputs] → [sequences, tokens, outputs]
  Tensor run(const Tensor& input) {
    const auto parts =
        input.split_with_sizes({shape_.outputs(), shape_.channels(), shape_.heads}, 2);
    const Tensor mixed =
        at::silu(convolve_reference(parts[1], weights_.filter, weights_.filter_bias, inputs_));
    const Tensor steps =
        at::softplus(parts[2] + weights_.dt_bias).clamp(shape_.dt_min, dt_max(shape_));
    std::vector<Tensor> chunks;
    for (std::int64_t first = 0; first < input.size(1); first += kChunk)
      chunks.push_back(
          scan(mixed.slice(1, first, first + kChunk), steps.slice(1, first, first + kChunk)));
    const Tensor gated = at::cat(chunks, 1) * at::silu(parts[0]);
    return rms_norm_reference(by_group(gated), by_group(weights_.norm), {.epsilon = shape_.epsilon})
        .flatten(2);
  }

  Tensor states() const { return at::cat({inputs_.flatten(1), state_.flatten(1)}, 1); }

 private:
  Tensor by_group(const Tensor& tensor) const { return tensor.unflatten(-1, {shape_.groups, -1}); }

  // Within a chunk the recurrence is a masked product; only the state crosses to the next.
  Tensor scan(const Tensor& mixed, const Tensor& steps) {
    const std::int64_t shared = shape_.groups * shape_.state_size;
    const auto parts = mixed.split_with_sizes({shape_.outputs(), shared, shared}, 2);
    const Tensor x = parts[0].unflatten(2, {shape_.groups, -1, shape_.head_size});
    const Tensor b = by_group(parts[1]);
    const Tensor c = by_group(parts[2]);
    const Tensor added = x * by_group(steps).unsqueeze(-1);

    const Tensor decay = by_group((steps * -weights_.a_log.exp()).cumsum(1));  // A logarithm.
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

RecurrentReference reference(const Mamba& mixer) {
  return {mixer.shape.state_elements(), listed(mixer.weights),
          [&](const std::vector<Tensor>& list, const Tensor& input, Tensor& states) {
            Reference sequences(mixer.shape, {list[0], list[1], list[2], list[3], list[4], list[5]},
                                states);
            Tensor output = sequences.run(input);
            states = sequences.states();
            return output;
          }};
}

kernels::MambaSizes sizes_of(const MambaShape& shape, at::ScalarType type) {
  return {.heads = static_cast<int>(shape.heads),
          .head_size = static_cast<int>(shape.head_size),
          .groups = static_cast<int>(shape.groups),
          .state_size = static_cast<int>(shape.state_size),
          .taps = static_cast<int>(shape.taps),
          .padded_state = kernels::widest_mamba_state(type == at::kFloat ? kernels::Type::fp32
                                                                         : kernels::Type::bf16)};
}

bool in_whole_packs(const MambaShape& shape, at::ScalarType type) {
  return type != at::kFloat && shape.heads % kernels::kPack == 0 &&
         shape.head_size % kernels::kPack == 0 && shape.state_size % kernels::kPack == 0;
}

bool sizes_fit(const kernels::MambaSizes& sizes, bool packed) {
  return sizes.state_size <= sizes.padded_state && sizes.taps <= kernels::kMostTaps &&
         sizes.padded_outputs() / sizes.groups <=
             kernels::kWidestMambaGroup * (packed ? kernels::kPack : 1);
}

template <typename Number>
kernels::MambaWeights<Number> pointers(const std::vector<Tensor>& list) {
  const auto to = [&](std::size_t i) {
    return list[i].defined() ? static_cast<Number*>(list[i].data_ptr()) : nullptr;
  };
  return {to(0), to(1), to(2), to(3), to(4), to(5)};
}

// A call of the kernels, and the scratch memory that all such calls need. As a child goes through
// its parent's rows again, there may be more `keys` than the input has rows.
class Call {
 public:
  Call(const Tensor& input, const Mamba& mixer, const Tensor& output, std::int64_t keys,
       Tensor scanned = {})
      : input_(input),
        output_(output),
        mixer_(&mixer),
        sizes_(sizes_of(mixer.shape, input.scalar_type())),
        packed_(in_whole_packs(mixer.shape, input.scalar_type()) &&
                packable({input, output, mixer.weights.norm})),
        scanned_(scanned.defined()
                     ? std::move(scanned)
                     : scratch({input.size(0), sizes_.padded_outputs()}, input.options())),
        convolved_(scratch({keys, sizes_.padded_channels()}, input.options())) {
    expect_shape(input, {input.size(0), mixer.shape.inputs()});
    if (output.defined()) expect_shape(output, {input.size(0), mixer.shape.outputs()});
    expect_shape(scanned_, {input.size(0), sizes_.padded_outputs()});
  }

  void add_scan(const Batch& batch, std::int64_t directions) {
    expect_shape(input_, {batch.tokens(), mixer_->shape.inputs()});
    batch_ = &batch;
    steps_ = new_by_key(2);
    states_ = scratch({directions, convolved_.size(0) / kernels::kScanChunk + 1,
                       sizes_.padded_outputs(), sizes_.padded_state},
                      input_.options());
  }

  void also_moves(std::initializer_list<Tensor> matrices) {
    packed_ = packed_ && packable(matrices);
  }

  // `count` numbers for each head and key.
  Tensor new_by_key(std::int64_t count) const {
    return scratch({count, sizes_.heads, convolved_.size(0)}, input_.options().dtype(at::kFloat));
  }

  const Tensor& scanned() const { return scanned_; }

  // The reference has a few states for each of its chunks, and each sequence starts a chunk.
  Coverage coverage() const {
    const MambaShape& shape = mixer_->shape;
    const std::int64_t keys = convolved_.size(0);
    const std::int64_t sequences = batch_ != nullptr ? std::ssize(batch_->keys.starts) - 1 : keys;
    const std::int64_t floats = keys * (20 * shape.inputs() + 6 * shape.heads * kChunk) +
                                (keys / kChunk + sequences) * 6 * shape.state_elements();
    return {sizes_fit(sizes_, packed_), floats * std::int64_t{sizeof(float)}};
  }

  kernels::Mamba job(const RecurrentStates& states = {}) const {
    const MambaShape& shape = mixer_->shape;
    kernels::Mamba job{.sizes = sizes_,
                       .dt_min = static_cast<float>(shape.dt_min),
                       .dt_max = static_cast<float>(dt_max(shape)),
                       .epsilon = static_cast<float>(shape.epsilon),
                       .weights = pointers<const void>(listed(mixer_->weights)),
                       .packed = packed_,
                       .scanned = matrix(scanned_)};
    job.input = matrix(input_);
    job.convolved = matrix(convolved_);
    job.output = matrix(output_);
    add_sequences(job, batch_, states);
    if (batch_ == nullptr) return job;
    job.steps = steps_.data_ptr<float>();
    job.states = states_.data_ptr();
    return job;
  }

 private:
  Tensor input_;
  Tensor output_;
  const Mamba* mixer_;
  const Batch* batch_ = nullptr;
  kernels::MambaSizes sizes_;
  bool packed_;
  Tensor scanned_;
  Tensor convolved_;
  Tensor steps_;
  Tensor states_;
};

}  // namespace

bool has_kernels(const MambaShape& shape, at::ScalarType type) {
  return sizes_fit(sizes_of(shape, type), in_whole_packs(shape, type));
}

Tensor mamba(const Tensor& input, const Mamba& mixer, const Batch& batch, const Tensor& output,
             const RecurrentStates& states) {
  Call call(input, mixer, output, batch.keys.starts.back());
  call.add_scan(batch, /*directions=*/1);
  dispatch(
      "mamba", input, call.coverage(),
      [&] { output.copy_(reference(mixer).forward(input, batch, states)); },
      [&](kernels::Stream stream) {
        kernels::mamba(call.job(states), compute_capability(input.device()), stream);
      });
  return call.scanned();
}

void mamba_backward(const Tensor& input, const Mamba& mixer, const Batch& batch,
                    const Tensor& scanned, const MixerGradients& gradients, const Tensor& output) {
  expect_shape(gradients.of_output, {batch.tokens(), mixer.shape.outputs()});
  expect_shape(gradients.of_input, input.sizes());
  const std::int64_t keys = batch.keys.starts.back();
  Call call(input, mixer, output, keys, scanned);
  call.add_scan(batch, /*directions=*/2);
  call.also_moves({gradients.of_output, gradients.of_input});
  const Tensor terms = call.new_by_key(kernels::kMambaTerms);
  const KeyGradient key_gradient(gradients.of_input.slice(1, mixer.shape.outputs()),
                                 batch.keys.sources);
  const std::int64_t partial_rows = convolution_partial_rows(keys);
  std::vector<Tensor> sums;
  std::vector<Tensor> partials;
  for (const Tensor& sum : listed(mixer.gradients)) {
    sums.push_back(sum.defined() ? sum.view(-1) : sum);
    partials.push_back(partials_for(sums.back(), partial_rows));
  }
  dispatch(
      "mamba", input, call.coverage(),
      [&] { reference(mixer).backward(input, batch, gradients, listed(mixer.gradients), output); },
      [&](kernels::Stream stream) {
        kernels::MambaBackward job{call.job()};
        job.has_scanned = scanned.defined();
        job.output_gradient = matrix(gradients.of_output);
        job.gate_gradient = matrix(gradients.of_input.narrow(1, 0, mixer.shape.outputs()));
        job.key_gradient = matrix(key_gradient.by_key());
        job.terms = terms.data_ptr<float>();
        job.partials = pointers<float>(partials);
        job.partial_rows = static_cast<int>(partial_rows);
        kernels::mamba_backward(job, compute_capability(input.device()), stream);
        key_gradient.sum_by_source();
        for (std::size_t i = 0; i < sums.size(); ++i) add_partials(sums[i], partials[i]);
      });
}

void mamba_step(const Tensor& input, const Mamba& mixer, const RecurrentStates& states,
                const Tensor& output) {
  expect_shape(states.slots, {input.size(0)});
  const Call call(input, mixer, output, input.size(0));
  dispatch(
      "mamba", input, call.coverage(), [&] { output.copy_(reference(mixer).step(input, states)); },
      [&](kernels::Stream stream) { kernels::mamba_step(call.job(states), stream); });
}

}  // namespace ftune::ops
