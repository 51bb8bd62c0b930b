#pragma once

#include <memory>
#include <optional>

#include "model/blocks/block.hpp"
#include "model/blocks/expert_mlps.hpp"
#include "model/blocks/router.hpp"
#include "model/linear/linear.hpp"

namespace ftune {

// A router sends each token of norm(x) through a few of many MLPs, and sums what they give. They
// may work in a narrower, latent width, and one shared MLP, with or without a gate, may see every
// token. It takes a tile of tokens at a time. The route is cheap, and is never kept.
class Experts final : public Block {
 public:
  Experts(const ExpertsDescription& description, Builder& builder);

  Saved forward(Stream& stream, const Pass& pass) const override;
  void backward(Saved saved, const Gradients& gradients, const Pass& pass) const override;
  CacheShape cache_shape() const override { return {}; }
  std::int64_t gradient_margin() const override { return 0; }
  bool needs_only_input() const override { return true; }
  bool can_be_captured() const override { return mlps_->has_kernels(); }

 private:
  struct Pair {
    Pair(const LinearPair& description, Builder& builder)
        : in(description.in, builder), out(description.out, builder) {}

    Linear in;
    Linear out;
  };
  struct Routed {
    Router::Choice choice;
    Tensor input;  // What the experts get, by token.
  };

  Saved new_saved(const Tensor& input, const Pass& pass, bool for_experts) const;
  Saved rows_of(Saved saved, Tile tile) const;

  Routed route(const Router::Inputs& inputs, const Pass& pass) const;
  void run_experts(const Routed& routed, const Saved& own, const Tensor& sums,
                   const Pass& pass) const;
  void add_shared(const Tensor& normed, const Saved& own, const Tensor& output,
                  const Pass& pass) const;
  // Each gives its part of the gradient of norm(x).
  Tensor backward_routed(const Tensor& normed, const Saved& own, bool kept_all,
                         const Gradients& gradients, const Pass& pass) const;
  Tensor backward_shared(const Tensor& normed, const Saved& own, Tensor gradient,
                         const Pass& pass) const;

  ops::Norm norm_;
  ops::Routing routing_;
  Router router_;
  std::shared_ptr<const ExpertMlps> mlps_;
  TokenDispatcher::Send send_;  // If the experts are spread over ranks.
  ops::Activation activation_;
  std::optional<Pair> latent_;
  std::optional<Pair> shared_;
  std::optional<Scorer> shared_gate_;
};

}  // namespace ftune
