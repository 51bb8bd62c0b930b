#pragma once

#include "model/blocks/block.hpp"
#include "model/linear/linear.hpp"
#include "ops/recurrent.hpp"

namespace ftune {

// out(mix(in(norm(x)))), where the mixer carries a recurrent state along each sequence.
class Recurrent : public Block {
 public:
  Saved forward(Stream& stream, const Pass& pass) const final;
  void backward(Saved saved, const Gradients& gradients, const Pass& pass) const final;
  std::int64_t gradient_margin() const final { return out_.margin(); }
  bool needs_only_input() const final { return out_.margin() == 0; }

 protected:
  Recurrent(const RecurrentDescription& description, Builder& builder);

 private:
  // May return something that saves `mix_backward` work. That is given it, or else nothing, and
  // writes `output` again if that is defined.
  virtual Tensor mix(const Tensor& input, const Pass& pass, const Tensor& output,
                     const ops::RecurrentStates& states) const = 0;
  virtual void mix_backward(const Tensor& input, const Batch& batch, const Tensor& kept,
                            const ops::MixerGradients& gradients, const Tensor& output) const = 0;
  virtual void step(const Tensor& input, const ops::RecurrentStates& states,
                    const Tensor& output) const = 0;

  void project(Stream& stream, Saved& saved, const Pass& pass) const;

  ops::Norm norm_;
  Linear in_;
  Linear out_;
};

}  // namespace ftune
