#include "ops/delta_net.hpp"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>
#include <vector>

#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/softplus.h>

#include "kernels/delta_net.hpp"
#include "ops/dispatch.hpp"
#include "ops/norm.hpp"

namespace ftune::ops {
namespace {

constexpr std::int64_t kChunk = 32;  // The reference's.
constexpr std::int64_t kMostNormRows = 16'384;

std::vector<Tensor> listed(const DeltaWeights& weights) {
  return {weights.filter, weights.dt_bias, weights.a_log, weights.norm};
}

// Each is [sequences, value_heads, tokens, size], where the gates' size is 1.
struct Tokens {
  Tensor queries;
  Tensor keys;
  Tensor values;
  Tensor beta;
  Tensor log_alpha;

  Tokens chunk_from(std::int64_t first) const {
    const auto cut = [&](const Tensor& all) { return all.slice(2, first, first + kChunk); };
    return {cut(queries), cut(keys), cut(values), cut(beta), cut(log_alpha)};
  }
};

// The rule for some tokens at once, as kernels/delta_net/delta_net.cu derives it. `state` is Sᵀ.
Tensor scan(const Tokens& chunk, Tensor& state) {
  const auto& [q, k, v, beta, log_alpha] = chunk;
  const Tensor gamma = log_alpha.cumsum(2);
  const Tensor whole = gamma.narrow(2, -1, 1);
  // Summed pair by pair, since a difference of two large γ would lose a small decay's digits.
  const Tensor between = log_alpha.expand({-1, -1, -1, q.size(2)}).tril(-1).cumsum(2);
  const Tensor decay = between.exp().tril();

  const Tensor errors = beta * (v - gamma.exp() * k.matmul(state.mT()));
  const Tensor updates =
      at::linalg_solve_triangular((beta * decay * k.matmul(k.mT())).tril(-1), errors,
                                  /*upper=*/false, /*left=*/true, /*unitriangular=*/true);
  Tensor output = gamma.exp() * q.matmul(state.mT()) + (decay * q.matmul(k.mT())).matmul(updates);
  state = whole.exp() * state + updates.mT().matmul(decay.narrow(2, -1, 1).mT() * k);
  return output;
}

Tokens tokens_of(const DeltaShape& shape, const DeltaWeights& weights, const Tensor& convolved,
                 const Tensor& b, const Tensor& a) {
  const auto by_head = [](const Tensor& flat, std::int64_t size) {
    return flat.unflatten(2, {-1, size}).transpose(1, 2);
  };
  const auto at_unit_length = [&](const Tensor& flat) {
    const Tensor heads = by_head(flat, shape.key_size);
    return (heads * (heads.square().sum(-1, /*keepdim=*/true) + 1e-6).rsqrt())
        .unsqueeze(2)
        .expand({-1, -1, shape.value_heads / shape.key_heads, -1, -1})
        .flatten(1, 2);
  };
  const std::int64_t width = shape.key_heads * shape.key_size;
  const auto parts = convolved.split_with_sizes({width, width, shape.outputs()}, 2);
  return {.queries = at_unit_length(parts[0]) / std::sqrt(shape.key_size),
          .keys = at_unit_length(parts[1]),
          .values = by_head(parts[2], shape.value_size),
          .beta = by_head(b.sigmoid(), 1),
          .log_alpha = by_head(-weights.a_log.exp() * at::softplus(a + weights.dt_bias), 1)};
}

Tensor advance(const DeltaShape& shape, const DeltaWeights& weights, const Tensor& input,
               Tensor& states) {
  const std::int64_t heads = shape.value_heads;
  const std::int64_t before = (shape.taps - 1) * shape.channels();
  Tensor past = states.slice(1, 0, before).unflatten(1, {shape.taps - 1, shape.channels()});
  Tensor state = states.slice(1, before).unflatten(1, {heads, shape.value_size, shape.key_size});

  const auto parts = input.split_with_sizes({shape.outputs(), shape.channels(), heads, heads}, 2);
  const Tokens tokens =
      tokens_of(shape, weights, at::silu(convolve_reference(parts[1], weights.filter, {}, past)),
                parts[2], parts[3]);
  std::vector<Tensor> chunks;
  for (std::int64_t first = 0; first < input.size(1); first += kChunk)
    chunks.push_back(scan(tokens.chunk_from(first), state));
  states = at::cat({past.flatten(1), state.flatten(1)}, 1);

  const Tensor scanned = at::cat(chunks, 2).transpose(1, 2);
  return rms_norm_reference(scanned, weights.norm, {.epsilon = shape.epsilon}).flatten(2) *
         (shape.sigmoid_gate ? parts[0].sigmoid() : at::silu(parts[0]));
}

RecurrentReference reference(const DeltaNet& mixer) {
  return {mixer.shape.state_elements(), listed(mixer.weights),
          [&](const std::vector<Tensor>& weights, const Tensor& input, Tensor& states) {
            return advance(mixer.shape, {weights[0], weights[1], weights[2], weights[3]}, input,
                           states);
          }};
}

template <typename Number>
kernels::DeltaWeights<Number> pointers(const std::vector<Tensor>& list) {
  const auto to = [&](std::size_t i) {
    return list[i].defined() ? static_cast<Number*>(list[i].data_ptr()) : nullptr;
  };
  return {to(0), to(1), to(2), to(3)};
}

// A call of the kernels, and the scratch memory that they need, in one piece. Without a batch, it
// is a decoding step.
class Call {
 public:
  enum class Serves : bool { forward, backward };

  // `memory`, if defined, is that of an earlier call with the same shapes.
  Call(const Tensor& input, const DeltaNet& mixer, const Batch* batch, const Tensor& output,
       Serves serves = Serves::forward, Tensor memory = {})
      : input_(input),
        output_(output),
        mixer_(&mixer),
        batch_(batch),
        keys_(batch != nullptr ? batch->keys.starts.back() : input.size(0)),
        memory_(std::move(memory)) {
    const DeltaShape& shape = mixer.shape;
    const std::int64_t tokens = batch != nullptr ? batch->tokens() : keys_;
    expect_shape(input, {tokens, shape.inputs()});
    if (output.defined()) expect_shape(output, {tokens, shape.outputs()});

    std::vector<std::tuple<Tensor*, std::int64_t, std::int64_t>> parts{
        {&convolved_, keys_, shape.channels()}, {&scanned_, keys_, shape.outputs()}};
    if (batch != nullptr) {
      const std::int64_t chunk_columns = shape.value_heads * kernels::kScanChunk;
      parts.insert(parts.end(),
                   {{&inverses_, keys_, chunk_columns},
                    {&scores_, keys_, chunk_columns},
                    {&gates_, kernels::kDeltaGates * shape.value_heads, 2 * keys_}});  // In fp32.
    }
    if (serves == Serves::backward) {
      parts.insert(parts.end(), {{&updates_, keys_, shape.outputs()},
                                 {&states_, (keys_ / kernels::kScanChunk + 1) * shape.outputs(),
                                  shape.key_size}});
    }
    std::vector<std::int64_t> starts{0};
    for (const auto& [part, rows, columns] : parts)
      starts.push_back(round_up(starts.back() + rows * columns, 256));
    if (!memory_.defined()) memory_ = scratch({starts.back()}, input.options());
    for (auto start = starts.begin(); const auto& [part, rows, columns] : parts)
      *part = memory_.narrow(0, *start++, rows * columns).view({rows, columns});
  }

  const Tensor& memory() const { return memory_; }
  const Tensor& states() const { return states_; }
  std::int64_t keys() const { return keys_; }
  // The reference has a few states for each of its chunks, and each sequence starts a chunk.
  Coverage coverage(std::initializer_list<Tensor> also_moved = {}) const {
    const DeltaShape& shape = mixer_->shape;
    const std::int64_t sequences = batch_ != nullptr ? std::ssize(batch_->keys.starts) - 1 : keys_;
    const std::int64_t each_key =
        20 * shape.inputs() + 16 * shape.value_heads * (kChunk + shape.key_size);
    const std::int64_t floats =
        keys_ * each_key + (keys_ / kChunk + sequences) * 6 * shape.state_elements();
    return {has_kernels(shape, input_.scalar_type()) &&
                packable({input_, output_, mixer_->weights.norm}) && packable(also_moved),
            floats * std::int64_t{sizeof(float)}};
  }

  kernels::DeltaNet job(const RecurrentStates& states = {}) const {
    const DeltaShape& shape = mixer_->shape;
    kernels::DeltaNet job{
        .sizes = {static_cast<int>(shape.key_heads), static_cast<int>(shape.value_heads),
                  static_cast<int>(shape.taps)},
        .epsilon = static_cast<float>(shape.epsilon),
        .sigmoid_gate = shape.sigmoid_gate,
        .weights = pointers<const void>(listed(mixer_->weights)),
        .scanned = matrix(scanned_),
        .inverses = matrix(inverses_),
        .scores = matrix(scores_),
        .gates = static_cast<float*>(matrix(gates_).data),
        .updates = matrix(updates_),
        .states = matrix(states_)};
    job.input = matrix(input_);
    job.convolved = matrix(convolved_);
    job.output = matrix(output_);
    add_sequences(job, batch_, states);
    return job;
  }

 private:
  Tensor input_;
  Tensor output_;
  const DeltaNet* mixer_;
  const Batch* batch_;
  std::int64_t keys_;
  Tensor memory_;
  Tensor convolved_;
  Tensor scanned_;
  Tensor inverses_;
  Tensor scores_;
  Tensor gates_;
  Tensor updates_;
  Tensor states_;
};

}  // namespace

bool has_kernels(const DeltaShape& shape, at::ScalarType type) {
  return type != at::kFloat && shape.key_size == kernels::kDeltaHead &&
         shape.value_size == kernels::kDeltaHead && shape.taps <= kernels::kMostTaps &&
         shape.inputs() % kernels::kPack == 0;
}

Tensor delta_net(const Tensor& input, const DeltaNet& mixer, const Batch& batch,
                 const Tensor& output, const RecurrentStates& states, bool keeps) {
  keeps =
      keeps && has_kernels(mixer.shape, input.scalar_type());  // The reference has no use for it.
  const Call call(input, mixer, &batch, output,
                  keeps ? Call::Serves::backward : Call::Serves::forward);
  dispatch(
      "delta_net", input, call.coverage(),
      [&] { output.copy_(reference(mixer).forward(input, batch, states)); },
      [&](kernels::Stream stream) {
        kernels::delta_net(call.job(states), compute_capability(input.device()), stream);
      });
  return keeps && call.coverage().fits ? call.memory() : Tensor();
}

void delta_net_backward(const Tensor& input, const DeltaNet& mixer, const Batch& batch,
                        const MixerGradients& gradients, const Tensor& output, const Tensor& kept) {
  const DeltaShape& shape = mixer.shape;
  expect_shape(gradients.of_output, {batch.tokens(), shape.outputs()});
  expect_shape(gradients.of_input, input.sizes());
  const Call call(input, mixer, &batch, output, Call::Serves::backward, kept);
  const std::int64_t keys = call.keys();
  const Tensor state_gradients = scratch_like(call.states());
  const KeyGradient key_gradient(gradients.of_input.slice(1, shape.outputs()), batch.keys.sources);

  const std::vector<Tensor> sums = listed(mixer.gradients);
  const std::vector<std::int64_t> rows{
      convolution_partial_rows(keys), keys, keys,
      round_up(std::min(keys * shape.value_heads, kMostNormRows), kernels::kDeltaNormRowsAtOnce)};
  std::vector<Tensor> partials(sums.size());
  for (std::size_t i = 0; i < sums.size(); ++i) {
    if (sums[i].defined()) partials[i] = scratch({rows[i], sums[i].numel()}, sums[i].options());
  }
  dispatch(
      "delta_net", input, call.coverage({gradients.of_output, gradients.of_input}),
      [&] { reference(mixer).backward(input, batch, gradients, sums, output); },
      [&](kernels::Stream stream) {
        kernels::DeltaNetBackward job{call.job()};
        job.has_forward = kept.defined();
        job.state_gradients = matrix(state_gradients);
        job.output_gradient = matrix(gradients.of_output);
        job.gate_gradient = matrix(gradients.of_input.narrow(1, 0, shape.outputs()));
        job.key_gradient = matrix(key_gradient.by_key());
        job.partials = pointers<float>(partials);
        job.partial_rows = static_cast<int>(rows.front());
        job.norm_rows = static_cast<int>(rows.back());
        kernels::delta_net_backward(job, compute_capability(input.device()), stream);
        key_gradient.sum_by_source();
        for (std::size_t i = 0; i < sums.size(); ++i) {
          if (sums[i].defined()) add_partials(sums[i].view(-1), partials[i]);
        }
      });
}

void delta_net_step(const Tensor& input, const DeltaNet& mixer, const RecurrentStates& states,
                    const Tensor& output) {
  expect_shape(states.slots, {input.size(0)});
  const Call call(input, mixer, nullptr, output);
  dispatch(
      "delta_net_step", input, call.coverage(),
      [&] { output.copy_(reference(mixer).step(input, states)); },
      [&](kernels::Stream stream) { kernels::delta_net_step(call.job(states), stream); });
}

}  // namespace ftune::ops
