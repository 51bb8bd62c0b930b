#pragma once

#include <optional>
#include <vector>

#include "model/builder.hpp"
#include "model/description.hpp"
#include "model/pass.hpp"
#include "ops/low_rank.hpp"
#include "support/random.hpp"

namespace ftune {

// Projections of one input that run as one product: frozen, trained, or with LoRA adapters; dense,
// in four bits or in FP8.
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
//
// In FP8 there is no matrix: W, x and dy are codes, and ops::fp8_product takes the border as a
// second term, in 16 bits. The adapters never see a code: u, du and their gradients come from x and
// dy.
class Linear {
 public:
  Linear(const LinearDescription& description, Builder& builder);

  std::int64_t inputs() const { return inputs_; }
  std::int64_t outputs() const { return outputs_; }
  std::int64_t margin() const { return border_; }

  // Scratch memory for the rows of `pass`.
  Activations new_input(const Pass& pass) const {
    return {pass.tile.rows, inputs_, border_, options_};
  }
  Activations new_gradient(const Pass& pass) const {
    return {pass.tile.rows, outputs_, border_, options_};
  }
  Tensor new_output(const Pass& pass) const {
    return scratch({pass.tile.rows, outputs_}, options_);
  }
  Tensor new_input_gradient(const Pass& pass) const {
    return scratch({pass.tile.rows, inputs_}, options_);
  }
  // Undefined with no adapter.
  Tensor new_low_rank(const Pass& pass) const {
    return border_ > 0 ? scratch({pass.tile.rows, round_up(ranks_, kernels::kPack)}, options_)
                       : Tensor();
  }
  // Undefined unless the weights are in FP8. The op that makes x or dy can fill these in passing;
  // `multiply` and `multiply_back` take a pass of their own if they aren't given them.
  ops::Fp8 new_quantized_input(const Pass& pass) const { return new_quantized(inputs_, pass); }
  ops::Fp8 new_quantized_gradient(const Pass& pass) const { return new_quantized(outputs_, pass); }

  // The matrix above, for `forward` and `backward_input`. Four-bit weights are unpacked into
  // scratch memory, so it is held no longer than it is needed. A decoding step has too few rows to
  // pay for that: it gets no matrix, and `forward` multiplies by the packed weights.
  Tensor fetch(const Pass& pass) const;

  // Writes u to the input's margin, and to `low_rank` if that is defined, unless it is decoding.
  void project_down(const Activations& input, const Tensor& low_rank, const Pass& pass) const;
  // The second half of that alone.
  void keep_low_rank(const Activations& input, const Tensor& low_rank) const;
  // y, from an input that has its u.
  void multiply(const Tensor& matrix, const Activations& input, const Tensor& output,
                const ops::Fp8& quantized = {}) const;
  // Both.
  void forward(const Tensor& matrix, const Activations& input, const Tensor& output,
               const Tensor& low_rank, const Pass& pass, const ops::Fp8& quantized = {}) const;

  // What writes du to the gradient's margin, and adds to the gradient of each B.
  std::vector<ops::LowRank> through_b(const Activations& gradient, const Tensor& low_rank) const;
  // dx, from a gradient that has its du.
  void multiply_back(const Tensor& matrix, const Activations& gradient, const Tensor& dx,
                     const Pass& pass, const ops::Fp8& quantized = {}) const;
  // Both. The rest of the backward pass needs x, which the op before this one can compute again in
  // between, as a by-product of its own backward pass.
  Tensor backward_input(const Tensor& matrix, const Activations& gradient, const Tensor& low_rank,
                        const Pass& pass) const;
  void backward_weights(const Activations& gradient, const Tensor& input, const Pass& pass) const;

  // Whether all that it learns is one adapter on each part, all of one scale, which take x as
  // it is. Then the op that makes x can do the work of `project_down` and `backward_weights` in
  // passing, with these.
  bool is_plain_lora(const Pass& pass) const;
  ops::Across through_a(const Activations& input) const;
  ops::Down into_a(const Activations& gradient) const;

 private:
  struct Adapter {
    Tile ranks;  // Its place in the border.
    double scale = 0;
    RandomKey dropout_key;
    Parameter a;
    Parameter b;
  };
  struct Part {
    Tile outputs;
    std::optional<ops::FourBit> packed;
    Parameter weight;  // If it is dense.
    Parameter bias;
    std::optional<Adapter> adapter;
  };

  void allocate(Builder& builder, bool dense);
  Adapter add_adapter(const std::string& module, Tile outputs, Tile ranks, Builder& builder) const;

  Tensor weights_in(const Tensor& matrix) const {
    return matrix.narrow(0, 0, outputs_).narrow(1, 0, inputs_);
  }
  Tensor a_in(const Tensor& matrix) const {
    return matrix.narrow(0, outputs_, border_).narrow(1, 0, inputs_);
  }
  Tensor b_in(const Tensor& matrix) const {
    return matrix.narrow(0, 0, outputs_).narrow(1, inputs_, border_);
  }

  bool decodes_packed() const;

  ops::Fp8 new_quantized(std::int64_t width, const Pass& pass) const;
  void forward_in_fp8(const Activations& input, const ops::Fp8& quantized,
                      const Tensor& output) const;
  void multiply_back_in_fp8(const Tensor& dx, const Activations& gradient,
                            const ops::Fp8& quantized, std::int64_t border) const;

  bool drops(const Pass& pass) const { return border_ > 0 && pass.training && dropout_ > 0; }
  Tensor drop(const Adapter& adapter, const Tensor& input, const Pass& pass) const;

  at::TensorOptions options_;
  std::int64_t inputs_;
  std::int64_t outputs_ = 0;
  std::int64_t ranks_ = 0;  // Of all adapters; the border is padded.
  std::int64_t border_ = 0;
  double scale_;
  std::optional<double> lora_scale_;  // If all adapters have the same.
  double dropout_ = 0;

  Tensor matrix_;      // [outputs + border, inputs + border], if all parts are dense.
  ops::Fp8 fp8_;       // [outputs, inputs], if they are in FP8.
  Tensor a_;           // [border, inputs], and
  Tensor b_;           // [outputs, border]: views of the matrix, if there is one.
  Tensor a_gradient_;  // [ranks, inputs]: one product fills it for all parts.
  Tensor biases_;      // [outputs], if any part has one.
  std::vector<Part> parts_;
};

}  // namespace ftune
