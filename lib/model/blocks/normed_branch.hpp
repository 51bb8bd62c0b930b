#pragma once

#include <memory>
#include <utility>

#include "model/blocks/block.hpp"
#include "ops/norm.hpp"

namespace ftune {

// Any block, with a second norm on its branch before that is added.
class NormedBranch final : public Block {
 public:
  NormedBranch(std::unique_ptr<const Block> inner, ops::Norm norm)
      : inner_(std::move(inner)), norm_(std::move(norm)) {}

  Saved forward(Stream& stream, const Pass& pass) const override;
  void backward(Saved saved, const Gradients& gradients, const Pass& pass) const override;
  CacheShape cache_shape() const override { return inner_->cache_shape(); }
  std::int64_t gradient_margin() const override { return 0; }
  bool needs_only_input() const override { return false; }
  bool can_be_captured() const override { return inner_->can_be_captured(); }

 private:
  std::unique_ptr<const Block> inner_;
  ops::Norm norm_;
};

}  // namespace ftune
