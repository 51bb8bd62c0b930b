#include "model/blocks/scaled_gradient.hpp"

#include "ops/gradient_scale.hpp"
#include "ops/rows.hpp"

namespace ftune {
namespace {

// Of the level. From here, fp16 at first reaches up by a factor of two million, and down by half a
// million.
constexpr double kMiddle = 0x1p-5;

}  // namespace

void ScaledGradient::backward(Saved saved, const Gradients& gradients, const Pass& pass) const {
  const Tensor given = gradients.branch.values();
  const Tensor scale = ops::scale_to_level(given, pass.gradient_level,
                                           room_ == Room::above ? kMiddle : ops::kNeverEnough);
  const Activations branch(given.size(0), given.size(1), inner().gradient_margin(),
                           given.options().dtype(at::kHalf));
  ops::scaled_sum(given, {}, scale, branch.values());

  // Within a hyper-connection, what it was given has a scale already.
  Pass scaled = pass;
  scaled.gradient_scale = scale;
  if (pass.gradient_scale.defined())
    scaled.gradient_scale = scratch_like(scale).copy_(scale).mul_(pass.gradient_scale);

  ops::while_scaled({&gradients.stream, 1}, scale, [&] {
    ops::while_scaled(parameter_gradients_, scaled.gradient_scale, [&] {
      inner().backward(std::move(saved), {branch, gradients.stream}, scaled);
    });
  });
}

}  // namespace ftune
