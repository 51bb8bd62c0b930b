#pragma once

#include "model/linear/scorer.hpp"
#include "model/pass.hpp"
#include "ops/route.hpp"

namespace ftune {

// Chooses each token's experts, and their weights.
class Router {
 public:
  Router(const ExpertsDescription& description, Builder& builder);

  // The stream, and its norm that the experts get; or the gradients of these two.
  struct Inputs {
    Tensor stream;
    Tensor normed;
  };
  struct Choice {
    Tensor input;
    Tensor logits;
    ops::Route unscaled;
    ops::Route route;  // With each expert's own scale in the weights.
  };
  Choice choose(const Inputs& inputs) const;

  // Adds to one of `gradients`. `gate_gradients` are as ops::route_backward takes them.
  void backward(const Inputs& inputs, const Choice& choice, const Tensor& gate_gradients,
                const Inputs& gradients, const Pass& pass) const;

 private:
  ops::Routing routing_;
  Scorer scorer_;
  Tensor choice_bias_;
  ops::Norm own_norm_;  // Of the stream, if its weight is defined.
  Parameter expert_scales_;
};

}  // namespace ftune
