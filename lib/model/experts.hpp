#pragma once

#include <optional>

#include "model/block.hpp"
#include "model/expert_linear.hpp"
#include "model/linear.hpp"

namespace ftune {

// A router sends each token of norm(x) through a few of many MLPs, and sums what they give. They
// may work in a narrower, latent width, and one shared MLP may see every token. It keeps only its
// input, and computes the rest again, a tile of tokens at a time.
class Experts final : public Block {
 public:
  Experts(const ExpertsDescription& description, Builder& builder);

  Saved forward(Stream& stream, const Pass& pass) const override;
  void backward(Saved saved, const Gradients& gradients, const Pass& pass) const override;
  std::int64_t gradient_margin() const override { return 0; }
  bool needs_only_input() const override { return true; }
  bool can_be_captured() const override { return false; }

 private:
  struct Pair {
    Pair(const LinearPair& description, Builder& builder)
        : in(description.in, builder), out(description.out, builder) {}

    Linear in;
    Linear out;
  };
  struct Trace;

  Trace trace(const Tensor& normed, const Pass& pass) const;
  Tensor activate(const Tensor& projected) const;
  Tensor activate_backward(const Tensor& projected, const Tensor& gradient) const;
  // Each gives its part of the gradient of norm(x).
  Tensor pull_back_routed(const Trace& traced, const Tensor& normed, Tensor gradient,
                          const Pass& pass) const;
  Tensor pull_back_shared(const Trace& traced, const Tensor& gradient, const Pass& pass) const;

  ops::Norm norm_;
  ops::Routing routing_;
  Parameter router_;
  Tensor choice_bias_;
  ExpertLinear in_;
  ExpertLinear out_;
  kernels::Activation activation_;
  std::optional<Pair> latent_;
  std::optional<Pair> shared_;
};

}  // namespace ftune
