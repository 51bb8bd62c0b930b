#pragma once

#include <utility>

#include "model/blocks/wrappers.hpp"

namespace ftune {

// Two feed-forward blocks that read the same stream. Its branch is the sum of theirs.
class SideBySide final : public Block {
 public:
  SideBySide(std::unique_ptr<const NormedBranch> first, std::unique_ptr<const NormedBranch> second)
      : first_(std::move(first)), second_(std::move(second)) {}

  Saved forward(Stream& stream, const Pass& pass) const override;
  void backward(Saved saved, const Gradients& gradients, const Pass& pass) const override;
  CacheShape cache_shape() const override { return {}; }
  std::int64_t gradient_margin() const override { return 0; }
  bool needs_only_input() const override { return false; }
  bool can_be_captured() const override {
    return first_->can_be_captured() && second_->can_be_captured();
  }

 private:
  std::unique_ptr<const NormedBranch> first_;
  std::unique_ptr<const NormedBranch> second_;
};

}  // namespace ftune
