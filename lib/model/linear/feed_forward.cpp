#include "model/linear/feed_forward.hpp"

#include "ops/gate.hpp"
#include "ops/low_rank.hpp"

namespace ftune {

FeedForward::FeedForward(const MlpDescription& description, Builder& builder)
    : in_(description.in, builder),
      out_(description.out, builder),
      activation_(description.activation) {}

// FP8's codes come from kernels that take a whole token at a time, and these don't.
bool FeedForward::fuses_forward() const {
  return out_.lora_.count() == 1 && !out_.storage_->takes_codes();
}

// The kernels take adapters on both the gate and up, and don't leave the activation behind.
bool FeedForward::fuses_backward() const {
  const bool gate_comes_first =
      is_gated(activation_) && activation_ != ops::Activation::clamped_swiglu;
  return fuses_forward() && !out_.is_tuned() && gate_comes_first &&
         in_.lora_.count() == in_.parts_.size() && !in_.storage_->takes_codes();
}

// Returns the last projection's input, with its low-rank product, which `kept` gets too.
Activations FeedForward::activate(const Kept& kept, const Pass& pass, const ops::Fp8& codes) const {
  Activations gated = out_.new_input(pass);
  if (fuses_forward()) {
    ops::gate_low_rank(activation_, kept.gate_up,
                       out_.lora_.through_a(gated, kept.out_low_rank, pass).front());
  } else {
    ops::gate(activation_, kept.gate_up, gated.values(), codes);
    out_.lora_.project_down(gated, kept.out_low_rank, pass);
  }
  return gated;
}

void FeedForward::decode(const Matrices& matrices, const Activations& input, const ops::Fp8& codes,
                         const Tensor& output, const Pass& pass) const {
  const Activations gated = out_.new_input(pass);
  ops::Fp8 gated_codes;
  if (in_.is_skinny(pass) && ops::can_gate(in_.skinny_, activation_)) {
    in_.multiply_skinny(input, codes, gated.values(), activation_);
  } else {
    const Tensor gate_up = in_.new_output(pass);
    in_.forward(matrices.in, input, gate_up, {}, pass, codes);
    gated_codes = out_.new_quantized_input(pass);
    ops::gate(activation_, gate_up, gated.values(), gated_codes);
  }
  out_.forward(matrices.out, gated, output, {}, pass, gated_codes);
}

void FeedForward::forward(const Matrices& matrices, const Activations& input, const ops::Fp8& codes,
                          const Kept& kept, const Tensor& output, const Pass& pass) const {
  in_.forward(matrices.in, input, kept.gate_up, kept.in_low_rank, pass, codes);
  pass.show("gate and up projections", kept.gate_up);
  const ops::Fp8 gated_codes = out_.new_quantized_input(pass);
  const Activations gated = activate(kept, pass, gated_codes);
  pass.show("activation", gated.values());
  out_.storage_->multiply(matrices.out, gated, gated_codes, out_.biases_, output);
}

void FeedForward::recompute(const Matrices& matrices, const Activations& input,
                            const ops::Fp8& codes, const Kept& kept, const Pass& pass) const {
  in_.forward(matrices.in, input, kept.gate_up, kept.in_low_rank, pass, codes);
  if (out_.margin() > 0) activate(kept, pass);
}

FeedForward::InGradients FeedForward::backward(const Matrices& matrices, const Kept& kept,
                                               const Activations& gradient,
                                               const Pass& pass) const {
  const Activations gate_up_gradient = in_.new_gradient(pass);
  const ops::Fp8 gradient_codes = in_.storage_->new_codes(pass.tile.rows, in_.outputs());
  {
    // The fused op works in place, or this would be where memory peaks.
    const Tensor gated_gradient = fuses_backward()
                                      ? gate_up_gradient.values().narrow(1, 0, out_.inputs())
                                      : out_.new_input_gradient(pass);
    ops::low_rank(out_.lora_.through_b(gradient, kept.out_low_rank));
    out_.multiply_back(matrices.out, gradient, gated_gradient, pass);
    pass.show("down projection", gated_gradient);

    const auto adapters = in_.lora_.through_b(gate_up_gradient, kept.in_low_rank);
    if (fuses_backward()) {
      ops::gate_low_rank_backward(activation_, kept.gate_up, gate_up_gradient.values(), adapters,
                                  out_.lora_.into_a(gradient, {}, pass).front());
    } else {
      const Tensor gated = out_.learns() ? gated_gradient : Tensor();
      ops::gate_backward(activation_, kept.gate_up, gated_gradient, gate_up_gradient.values(),
                         gated, gradient_codes);
      if (out_.learns()) out_.backward_weights(gradient, gated, pass);
      ops::low_rank(adapters);
    }
    pass.show("activation", gate_up_gradient.values());
  }

  if (!pass.wants_input_gradient) return {gate_up_gradient, {}};
  const Tensor input_gradient = in_.new_input_gradient(pass);
  in_.multiply_back(matrices.in, gate_up_gradient, input_gradient, pass, gradient_codes);
  pass.show("gate and up projections", input_gradient);
  return {gate_up_gradient, input_gradient};
}

}  // namespace ftune
