#pragma once

#include "model/block.hpp"
#include "model/linear.hpp"
#include "ops/mamba.hpp"

namespace ftune {

// out(mamba(in(norm(x)))). It keeps only its input, and computes the rest again.
class Mamba final : public Block {
 public:
  Mamba(const MambaDescription& description, Builder& builder);

  Saved forward(Stream& stream, const Pass& pass) const override;
  void backward(Saved saved, const Gradients& gradients, const Pass& pass) const override;
  std::int64_t gradient_margin() const override { return 0; }
  bool needs_only_input() const override { return true; }
  bool can_be_captured() const override { return false; }

 private:
  struct Trace {
    Linear::Trace in;
    Linear::Trace out;
  };
  Trace trace(Stream& stream, const Pass& pass) const;

  ops::Norm norm_;
  Linear in_;
  Linear out_;
  ops::Mamba mixer_;
};

}  // namespace ftune
