#pragma once

#include "model/blocks/block.hpp"
#include "model/linear/feed_forward.hpp"

namespace ftune {

// A feed-forward layer on norm(x), a tile of tokens at a time.
class Mlp final : public Block {
 public:
  Mlp(const MlpDescription& description, Builder& builder);

  Saved forward(Stream& stream, const Pass& pass) const override;
  void backward(Saved saved, const Gradients& gradients, const Pass& pass) const override;
  CacheShape cache_shape() const override { return {}; }
  std::int64_t gradient_margin() const override { return layers_.out().margin(); }
  bool needs_only_input() const override { return true; }

 private:
  ops::Norm norm_;
  FeedForward layers_;
};

}  // namespace ftune
