#include <cmath>
#include <vector>

#include "model/vision/steps/kinds.hpp"
#include "ops/attention.hpp"
#include "ops/axial_rope.hpp"
#include "tensor/device.hpp"

namespace ftune::vision {
namespace {

// Each axis has a quarter of a head's size in pairs, and the same frequencies.
ops::AxialRotation rotation_of(const SelfAttention& shape, at::Device device) {
  if (shape.rope == SelfAttention::Rope::none) return {};
  const bool columns_first = shape.rope == SelfAttention::Rope::columns_then_rows;
  const std::int64_t each = shape.head_size / 4;
  std::vector<std::int64_t> axes;
  std::vector<float> frequencies;
  for (std::int64_t pair = 0; pair < 2 * each; ++pair) {
    const float exponent = static_cast<float>(pair % each) / static_cast<float>(each);
    axes.push_back((pair < each) == columns_first ? 1 : 0);
    frequencies.push_back(1 / std::pow(static_cast<float>(shape.theta), exponent));
  }
  return {.axes = upload(axes, device),
          .frequencies = upload(frequencies, device),
          .parts = columns_first ? 2 : 1};
}

class AttentionStep final : public Step {
 public:
  AttentionStep(const SelfAttention& shape, Builder& builder)
      : shape_(shape), rotation_(rotation_of(shape, builder.options().device())) {}

  Tensor forward(const Tensor& input, const Trip& trip) const override {
    return attend(rotated(input, trip), trip).output.flatten(1);
  }
  Tensor backward(const Tensor& input, const Tensor& gradient, const Trip& trip) const override {
    const ops::Heads heads = rotated(input, trip);
    const ops::AttentionOutput attended = attend(heads, trip);
    Tensor result = scratch_like(input);
    ops::attention_backward(heads, masking(trip), attended, by_head(gradient), split(result));
    if (rotates()) ops::axial_rope_backward(queries_and_keys(result), rotation(trip));
    return result;
  }
  std::int64_t outputs(std::int64_t /*inputs*/) const override {
    return shape_.heads * shape_.head_size;
  }

 private:
  Tensor by_head(const Tensor& flat) const { return flat.unflatten(1, {-1, shape_.head_size}); }
  Tensor queries_and_keys(const Tensor& flat) const {
    return by_head(flat).narrow(1, 0, shape_.heads + shape_.kv_heads);
  }
  ops::Heads split(const Tensor& flat) const {
    const auto parts =
        by_head(flat).split_with_sizes({shape_.heads, shape_.kv_heads, shape_.kv_heads}, 1);
    return {parts[0], parts[1], parts[2]};
  }
  bool rotates() const { return shape_.rope != SelfAttention::Rope::none; }
  ops::AxialRotation rotation(const Trip& trip) const {
    ops::AxialRotation placed = rotation_;
    placed.positions = trip.places;
    return placed;
  }
  ops::Heads rotated(const Tensor& input, const Trip& trip) const {
    if (!rotates()) return split(input);
    const Tensor given = queries_and_keys(input);
    const Tensor both = scratch_like(given);
    ops::axial_rope(given, rotation(trip), both);
    return {both.slice(1, 0, shape_.heads), both.slice(1, shape_.heads), split(input).values};
  }
  ops::AttentionMask masking(const Trip& trip) const {
    return {.rows = trip.segments, .keys = trip.segments, .scale = shape_.scale, .causal = false};
  }
  ops::AttentionOutput attend(const ops::Heads& heads, const Trip& trip) const {
    const Tensor& queries = heads.queries;
    ops::AttentionOutput attended{
        scratch_like(queries),
        scratch(queries.sizes().slice(0, 2), queries.options().dtype(at::kFloat))};
    ops::attention(heads, masking(trip), attended);
    return attended;
  }

  SelfAttention shape_;
  ops::AxialRotation rotation_;  // Without its positions.
};

}  // namespace

StepPointer step_for(const SelfAttention& shape, Builder& builder) {
  return std::make_unique<AttentionStep>(shape, builder);
}

}  // namespace ftune::vision
