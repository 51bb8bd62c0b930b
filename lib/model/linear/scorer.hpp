#pragma once

#include "model/builder.hpp"

namespace ftune {

// A linear layer that is never quantized or adapted, and gives logits in fp32.
class Scorer {
 public:
  Scorer(const Projection& projection, std::int64_t inputs, double scale, Builder& builder);

  Tensor logits(const Tensor& input) const;
  // Adds to `input_gradient`.
  void backward(const Tensor& input, const Tensor& by_logit, const Tensor& input_gradient) const;

 private:
  Parameter weight_;
  Parameter bias_;
  double scale_;
};

}  // namespace ftune
