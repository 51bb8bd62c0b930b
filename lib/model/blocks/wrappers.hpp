// Blocks that are any other block, and a little more before or after it.
#pragma once

#include <memory>
#include <utility>

#include "model/blocks/block.hpp"
#include "ops/norm.hpp"

namespace ftune {

// Declares what its inner block does.
class Wrapper : public Block {
 public:
  CacheShape cache_shape() const override { return inner_->cache_shape(); }
  Sharing sharing() const override { return inner_->sharing(); }
  std::int64_t gradient_margin() const override { return inner_->gradient_margin(); }
  bool needs_only_input() const override { return false; }
  bool can_be_captured() const override { return inner_->can_be_captured(); }

 protected:
  explicit Wrapper(std::unique_ptr<const Block> inner) : inner_(std::move(inner)) {}

  const Block& inner() const { return *inner_; }

 private:
  std::unique_ptr<const Block> inner_;
};

// A second norm, on the branch before that is added.
class NormedBranch final : public Wrapper {
 public:
  NormedBranch(std::unique_ptr<const Block> inner, ops::Norm norm)
      : Wrapper(std::move(inner)), norm_(std::move(norm)) {}

  // The last of what it saves is always defined.
  Saved forward(Stream& stream, const Pass& pass) const override;
  void backward(Saved saved, const Gradients& gradients, const Pass& pass) const override;
  std::int64_t gradient_margin() const override { return 0; }

 private:
  ops::Norm norm_;
};

// The stream itself is normed first.
class NormedStream final : public Wrapper {
 public:
  NormedStream(std::unique_ptr<const Block> inner, ops::Norm norm)
      : Wrapper(std::move(inner)), norm_(std::move(norm)) {}

  Saved forward(Stream& stream, const Pass& pass) const override;
  void backward(Saved saved, const Gradients& gradients, const Pass& pass) const override;

 private:
  ops::Norm norm_;
};

// The whole stream is then multiplied by a constant: fp32 [1].
class ScaledStream final : public Wrapper {
 public:
  ScaledStream(std::unique_ptr<const Block> inner, Tensor factor)
      : Wrapper(std::move(inner)), factor_(std::move(factor)) {}

  Saved forward(Stream& stream, const Pass& pass) const override;
  void backward(Saved saved, const Gradients& gradients, const Pass& pass) const override;

 private:
  Tensor factor_;
};

}  // namespace ftune
