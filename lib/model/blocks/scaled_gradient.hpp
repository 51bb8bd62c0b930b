// The stream's gradient shrinks as the stream grows, and a block with large outputs enlarges it
// again on the way in. So where the stream outgrows fp16, no one loss scale fits all blocks.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "model/blocks/wrappers.hpp"

namespace ftune {

// Gives its inner block the branch's gradient in fp16, multiplied by the power of two that brings
// it to `Pass::gradient_level`. What that block adds to the stream's gradient and to its
// parameters' comes out without the scale.
class ScaledGradient final : public Wrapper {
 public:
  ScaledGradient(std::unique_ptr<const Block> inner, std::vector<Tensor> parameter_gradients)
      : Wrapper(std::move(inner)), parameter_gradients_(std::move(parameter_gradients)) {}

  Saved forward(Stream& stream, const Pass& pass) const override {
    return inner().forward(stream, pass);
  }
  void backward(Saved saved, const Gradients& gradients, const Pass& pass) const override;
  std::int64_t gradient_margin() const override { return 0; }
  bool needs_only_input() const override { return inner().needs_only_input(); }

 private:
  std::vector<Tensor> parameter_gradients_;
};

}  // namespace ftune
