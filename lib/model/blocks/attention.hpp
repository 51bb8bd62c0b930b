#pragma once

#include <optional>
#include <string>

#include "model/blocks/block.hpp"
#include "model/linear/linear.hpp"
#include "ops/attention.hpp"
#include "ops/rope.hpp"

namespace ftune {

// out(attention(rope(q), rope(k), v)), where [q, k, v] = in(norm(x)). Any gates, which come with
// those, scale the attention's result. A block that uses another's keys and values caches them for
// itself, since that one may be on another device.
class Attention final : public Block {
 public:
  Attention(const AttentionDescription& description, Builder& builder);

  Saved forward(Stream& stream, const Pass& pass) const override;
  void backward(Saved saved, const Gradients& gradients, const Pass& pass) const override;
  CacheShape cache_shape() const override { return {shape_.kv_heads, shape_.head_size}; }
  Sharing sharing() const override;
  std::int64_t gradient_margin() const override { return out_.margin(); }
  bool needs_only_input() const override { return false; }

 private:
  // Of the input projection's output, or of its gradient. Each is [tokens, heads, head_size].
  struct Parts {
    Tensor queries;
    Tensor keys;
    Tensor values;
    Tensor gates;
  };

  void project(Stream& stream, Saved& saved, const Pass& pass) const;
  void rotate(Saved& saved, const Pass& pass) const;
  void rotate_backward(const Tensor& projected, const Tensor& gradient, const Parts& of_rotated,
                       const Pass& pass) const;
  void share_backward(const Parts& of_rotated, const Pass& pass) const;
  void attend(const Saved& saved, const Pass& pass) const;
  ops::Heads heads(const Saved& saved) const;
  Parts split(const Tensor& side_by_side) const;
  Tensor queries_and_keys(const Tensor& side_by_side) const;
  bool has_head_norms() const { return query_norm_.weight.defined() || key_norm_.weight.defined(); }
  Tensor by_head(const Tensor& flat) const;
  ops::Rotation rotation(const ops::Norm& head_norm, const Pass& pass) const;
  ops::Rotation value_norm_alone(const Pass& pass) const;
  bool is_gated() const { return shape_.gate != OutputGate::none; }
  bool rotates_into_cache(const Pass& pass) const;
  ops::AttentionMask masking(const Pass& pass) const;

  AttentionShape shape_;
  ops::Norm norm_;
  Linear in_;
  Linear out_;
  ops::Norm query_norm_;
  ops::Norm key_norm_;
  ops::Norm value_norm_;
  Parameter sinks_;
  bool borrows_kv_;
  bool lends_kv_;
  std::string shared_keys_;  // Their names in `Pass::shared`.
  std::string shared_values_;
  Tensor frequencies_;
  double rope_amplitude_;
  double scale_;
  std::optional<ops::QueryScaling> query_scaling_;
  Tensor rope_axes_;  // For M-RoPE.
};

}  // namespace ftune
