#pragma once

#include "model/block.hpp"
#include "model/linear.hpp"

namespace ftune {

// out(activation(gate) · up), where [gate, up] = in(norm(x)), a tile of tokens at a time.
class Mlp final : public Block {
 public:
  Mlp(const MlpDescription& description, Builder& builder);

  Saved forward(Stream& stream, const Pass& pass) const override;
  void backward(Saved saved, const Gradients& gradients, const Pass& pass) const override;
  std::int64_t gradient_margin() const override { return out_.margin(); }
  bool needs_only_input() const override { return true; }

 private:
  Saved new_saved(const Tensor& input, const Pass& pass) const;
  bool fuses(const Pass& pass) const;
  Activations activate(const Saved& own, const Pass& pass, const ops::Fp8& codes = {}) const;

  ops::Norm norm_;
  Linear in_;
  Linear out_;
  kernels::Activation activation_;
};

}  // namespace ftune
