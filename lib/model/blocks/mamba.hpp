#pragma once

#include "model/blocks/block.hpp"
#include "model/linear/linear.hpp"
#include "ops/mamba.hpp"

namespace ftune {

// out(mamba(in(norm(x))))
class Mamba final : public Block {
 public:
  Mamba(const MambaDescription& description, Builder& builder);

  Saved forward(Stream& stream, const Pass& pass) const override;
  void backward(Saved saved, const Gradients& gradients, const Pass& pass) const override;
  CacheShape cache_shape() const override {
    return {.state_elements = mixer_.shape.state_elements()};
  }
  std::int64_t gradient_margin() const override { return out_.margin(); }
  bool needs_only_input() const override { return true; }
  bool can_be_captured() const override;

 private:
  Saved project(Stream& stream, const Pass& pass) const;
  Tensor mix(const Tensor& projected, const Tensor& mixed, const Pass& pass) const;

  ops::Norm norm_;
  Linear in_;
  Linear out_;
  bool out_learns_;
  ops::Mamba mixer_;
};

}  // namespace ftune
