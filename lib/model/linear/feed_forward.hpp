#pragma once

#include "model/linear/linear.hpp"

namespace ftune {

// out(activation(gate) · up), where [gate, up] = in(x). The activation's kernels make the
// products of LoRA adapters in passing.
class FeedForward {
 public:
  FeedForward(const MlpDescription& description, Builder& builder);

  const Linear& in() const { return in_; }
  const Linear& out() const { return out_; }

  // As Linear::fetch. They serve any number of tiles.
  struct Matrices {
    Tensor in;
    Tensor out;
  };
  Matrices fetch(const Pass& pass) const { return {in_.fetch(pass), out_.fetch(pass)}; }

  // What the backward pass reads.
  struct Kept {
    Tensor gate_up;
    Tensor in_low_rank;
    Tensor out_low_rank;
  };
  Kept new_kept(const Pass& pass) const {
    return {in_.new_output(pass), in_.new_low_rank(pass), out_.new_low_rank(pass)};
  }

  // Both fill `kept`, which for the first needs no more than `gate_up`. `codes` are those of
  // `input`, or undefined.
  void forward(const Matrices& matrices, const Activations& input, const ops::Fp8& codes,
               const Kept& kept, const Tensor& output, const Pass& pass) const;
  void recompute(const Matrices& matrices, const Activations& input, const ops::Fp8& codes,
                 const Kept& kept, const Pass& pass) const;

  // The same for a decoding step, which keeps nothing.
  void decode(const Matrices& matrices, const Activations& input, const ops::Fp8& codes,
              const Tensor& output, const Pass& pass) const;

  // All of the backward pass but `in().backward_weights`, which takes the first of these.
  struct InGradients {
    Activations gate_up;
    Tensor input;  // Undefined unless the pass wants it.
  };
  InGradients backward(const Matrices& matrices, const Kept& kept, const Activations& gradient,
                       const Pass& pass) const;

 private:
  bool fuses_forward() const;
  bool fuses_backward() const;
  Activations activate(const Kept& kept, const Pass& pass, const ops::Fp8& codes = {}) const;

  Linear in_;
  Linear out_;
  kernels::Activation activation_;
};

}  // namespace ftune
