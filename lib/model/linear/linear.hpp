#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "model/linear/lora.hpp"
#include "model/linear/storage.hpp"

namespace ftune {

// Projections of one input that run as one product: a Storage of weights, frozen or trained, and
// any LoRA adapters.
//
// The adapters lie in a border of the weight matrix, and activations come with a margin for their
// low-rank products, so LoRA widens each base product by a few columns instead of adding another
// trip through the largest activations:
//
//             ┌ W  B ┐      y  = [ x | u] · [W | B]ᵀ     where  u = s · x · Aᵀ
//    matrix = │      │
//             └ A  0 ┘      dx = [dy | du] · [W ; A]     where du = s · dy · B
//
// Each part has its own rows of A and its own block of B; the rest of the border is zero.
class Linear {
 public:
  Linear(const LinearDescription& description, Builder& builder);

  std::int64_t inputs() const { return inputs_; }
  std::int64_t outputs() const { return outputs_; }
  std::int64_t margin() const { return lora_.margin(); }

  // Scratch memory for the rows of `pass`.
  Activations new_input(const Pass& pass) const {
    return {pass.tile.rows, inputs_, margin(), options_};
  }
  Activations new_gradient(const Pass& pass) const {
    return {pass.tile.rows, outputs_, margin(), options_};
  }
  Tensor new_output(const Pass& pass) const {
    return scratch({pass.tile.rows, outputs_}, options_);
  }
  // For what `forward` keeps for `backward_input`. Undefined with no adapter.
  Tensor new_low_rank(const Pass& pass) const { return lora_.new_low_rank(pass); }
  // Undefined unless the weights are in FP8. The op that makes x can fill these in passing;
  // `forward` takes a pass of its own if it isn't given them.
  ops::Fp8 new_quantized_input(const Pass& pass) const {
    return storage_->new_codes(pass.tile.rows, inputs_);
  }

  // The matrix above, for `forward` and `backward_input`. It may be scratch memory, so it is held
  // no longer than it is needed.
  Tensor fetch(const Pass& pass) const { return is_skinny(pass) ? Tensor() : storage_->fetch(); }

  // `low_rank` may be undefined.
  void forward(const Tensor& matrix, const Activations& input, const Tensor& output,
               const Tensor& low_rank, const Pass& pass, const ops::Fp8& quantized = {}) const;

  // The first gives dx. If the layer learns, the second needs x, which the op before this one can
  // compute again in between, as a by-product of its own backward pass.
  bool learns() const { return margin() > 0 || is_tuned(); }
  Tensor backward_input(const Tensor& matrix, const Activations& gradient, const Tensor& low_rank,
                        const Pass& pass) const;
  void backward_weights(const Activations& gradient, const Tensor& input, const Pass& pass) const;

  // Each pass as a whole, on plain tensors and with nothing kept, at the price of copies.
  void apply(const Tensor& input, const Tensor& output, const Pass& pass) const;
  // y + `addend`, which may be undefined. That and the biases ride in the product's epilogue, so it
  // is only for a layer with no scale, and not in FP8.
  Tensor apply_onto(const Tensor& input, const Tensor& addend, const Pass& pass) const;
  // tanh-GELU of y, on the same terms.
  Tensor apply_gelu(const Tensor& input, const Pass& pass) const;
  Tensor apply_backward(const Tensor& input, const Tensor& gradient, const Pass& pass) const;

 private:
  friend class FeedForward;  // It fuses some of the adapters' steps into its activation.

  struct Part {
    Tile outputs;
    Parameter weight;
    Parameter bias;
  };

  Tensor new_input_gradient(const Pass& pass) const {
    return scratch({pass.tile.rows, inputs_}, options_);
  }
  // [x | u]
  Tensor with_low_rank(const Tensor& input, const Pass& pass) const;
  // Whether the pass is a decoding step that needs no matrix, and goes through the next.
  bool is_skinny(const Pass& pass) const;
  void multiply_skinny(const Activations& input, ops::Fp8 quantized, const Tensor& output,
                       std::optional<ops::Activation> gate = {}) const;
  // dx, from a gradient that has its du.
  void multiply_back(const Tensor& matrix, const Activations& gradient, const Tensor& dx,
                     const Pass& pass, const ops::Fp8& quantized = {}) const;
  // Whether it trains any of its own weights or biases.
  bool is_tuned() const;

  at::TensorOptions options_;
  std::int64_t inputs_;
  std::int64_t outputs_ = 0;
  double scale_;
  std::unique_ptr<Storage> storage_;
  Lora lora_;
  Tensor biases_;  // [outputs], if any part has one.
  std::vector<Part> parts_;
  ops::SkinnyLayer skinny_;  // The same tensors.
};

}  // namespace ftune
