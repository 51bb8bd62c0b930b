#include "model/blocks/expert_mlps.hpp"

#include <string>
#include <utility>

#include "ops/gradient_scale.hpp"
#include "ops/route.hpp"

namespace ftune {
namespace {

// Results of up to 16 million then fit fp16, and those from 0.002 on keep as many bits as in bf16.
constexpr double kHeadroom = 256;

// PEFT wraps the experts' module once for each projection that it adapts, the first innermost.
std::string adapter_of(const ExpertProjection& projection, bool wrapped_again) {
  return projection.module.substr(0, projection.module.rfind('.')) +
         (wrapped_again ? ".base_layer" : "");
}

}  // namespace

ExpertMlps::ExpertMlps(const ExpertsDescription& description, Builder& builder)
    : options_(builder.options()),
      first_gradient_(builder.unclaimed_gradients()),
      in_(description.in, description.routing.experts,
          adapter_of(description.in, builder.tuning().adapts(description.out.module)), builder),
      out_(description.out, description.routing.experts, adapter_of(description.out, false),
           builder),
      gradients_(builder.claim_gradients(first_gradient_)),
      activation_(description.activation),
      headroom_(builder.widens_stream() ? kHeadroom : 1) {}

bool ExpertMlps::has_kernels() const {
  return ops::has_grouped_kernels(options_, in_.inputs()) &&
         ops::has_grouped_kernels(options_, out_.inputs());
}

ExpertMlps::Kept ExpertMlps::new_kept(std::int64_t rows) const {
  const auto room = [&](std::int64_t width) {
    return width > 0 ? scratch({rows, width}, options_) : Tensor();
  };
  return {room(in_.outputs()), room(in_.border()), room(out_.border())};
}

void ExpertMlps::forward(const DispatchBuffer& dispatched, Kept kept) const {
  const std::int64_t rows = dispatched.rows.size(0);
  if (!kept.projected.defined()) kept = new_kept(rows);
  in_.forward(dispatched.rows, dispatched.ends, kept.in_low_rank, kept.projected);
  const Tensor activated = scratch({rows, out_.inputs()}, options_);
  ops::gate(activation_, kept.projected, activated);
  out_.forward(activated, dispatched.ends, kept.out_low_rank, dispatched.rows, 1 / headroom_);
}

void ExpertMlps::decode(const DispatchBuffer& dispatched) const {
  const std::optional<ops::SkinnyLayer> in = in_.skinny();
  const std::optional<ops::SkinnyLayer> out = out_.skinny(1 / headroom_);
  if (!in || !out) {
    forward(dispatched, {});
    return;
  }
  const ops::SkinnyInput input{.values = dispatched.rows, .ends = dispatched.ends};
  const Tensor activated = scratch({dispatched.rows.size(0), out_.inputs()}, options_);
  if (ops::can_gate(*in, activation_)) {
    ops::skinny_matmul(activated, input, *in, activation_);
  } else {
    const Tensor projected = scratch({dispatched.rows.size(0), in_.outputs()}, options_);
    ops::skinny_matmul(projected, input, *in);
    ops::gate(activation_, projected, activated);
  }
  ops::skinny_matmul(dispatched.rows, {.values = activated, .ends = dispatched.ends}, *out);
}

// Rows from different ranks have different scales.
void ExpertMlps::backward(const DispatchBuffer& dispatched, Kept kept) const {
  const auto work = [&] { backward_at_one_scale(dispatched, std::move(kept)); };
  const Tensor& scales = dispatched.scales;
  if (!scales.defined()) return work();
  const Tensor common = ops::common_scale(dispatched.gradient, scales);
  const Tensor excess = scratch_like(scales).copy_(scales).div_(common);
  dispatched.gradient.div_(excess);
  ops::while_scaled(gradients_, common, work);
  dispatched.gradient.mul_(excess);
  dispatched.gate_gradients.mul_(excess);
}

// The last product is linear, so but for its bias a row's gate gradient is the same before it as
// after it. That saves keeping the widest of the activations.
void ExpertMlps::backward_at_one_scale(const DispatchBuffer& dispatched, Kept kept) const {
  const Tensor& ends = dispatched.ends;
  const bool kept_all = kept.projected.defined();
  if (!kept_all) {
    kept = new_kept(dispatched.rows.size(0));
    in_.forward(dispatched.rows, ends, kept.in_low_rank, kept.projected);
  }

  const Tensor projected_gradient = scratch_like(kept.projected);
  {
    const Tensor activated = scratch({dispatched.rows.size(0), out_.inputs()}, options_);
    const Tensor activated_gradient = scratch_like(activated);
    const Tensor low_rank_gradient =
        out_.backward_input(dispatched.gradient, ends, activated_gradient);
    ops::gate_backward(activation_, kept.projected, activated_gradient, projected_gradient,
                       activated);
    ops::row_dots(activated, activated_gradient, dispatched.gate_gradients);
    out_.add_bias_dots(dispatched.gradient, ends, dispatched.gate_gradients);
    if (!kept_all) out_.project_down(activated, ends, kept.out_low_rank);
    out_.backward_weights({dispatched.gradient, low_rank_gradient}, {activated, kept.out_low_rank},
                          ends);
  }
  const Tensor low_rank_gradient =
      in_.backward_input(projected_gradient, ends, dispatched.gradient);
  in_.backward_weights({projected_gradient, low_rank_gradient}, {dispatched.rows, kept.in_low_rank},
                       ends);
}

}  // namespace ftune
