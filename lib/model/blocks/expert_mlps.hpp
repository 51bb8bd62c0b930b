#pragma once

#include <vector>

#include "model/linear/expert_linear.hpp"
#include "ops/gate.hpp"
#include "parallel/token_dispatcher.hpp"

namespace ftune {

// The MLPs of the experts that this rank works for, on rows that are sorted by expert.
class ExpertMlps {
 public:
  ExpertMlps(const ExpertsDescription& description, Builder& builder);

  // What the backward pass can compute again. Each has a row for each row of the input.
  struct Kept {
    Tensor projected;
    Tensor in_low_rank;
    Tensor out_low_rank;
  };
  Kept new_kept(std::int64_t rows) const;

  // Both change `dispatched` in place, as parallel/token_dispatcher.hpp says. `kept` may be empty.
  void forward(const DispatchBuffer& dispatched, Kept kept) const;
  void backward(const DispatchBuffer& dispatched, Kept kept) const;

  // The forward pass of a decoding step.
  void decode(const DispatchBuffer& dispatched) const;

  std::int64_t width() const { return in_.inputs(); }
  // `forward` leaves its results divided by this. They take the place of its input, so in fp16 they
  // can't widen with the residual stream, and get that much more range instead.
  double headroom() const { return headroom_; }
  bool has_kernels() const;

 private:
  void backward_at_one_scale(const DispatchBuffer& dispatched, Kept kept) const;

  at::TensorOptions options_;
  std::size_t first_gradient_;
  ExpertLinear in_;
  ExpertLinear out_;
  std::vector<Tensor> gradients_;  // Of those two.
  ops::Activation activation_;
  double headroom_;
};

}  // namespace ftune
