#include "model/linear/linear.hpp"

#include <algorithm>

#include "ops/gradient_sum.hpp"
#include "ops/matmul.hpp"
#include "ops/rows.hpp"

namespace ftune {

Linear::Linear(const LinearDescription& description, Builder& builder)
    : options_(builder.options()),
      inputs_(description.inputs),
      scale_(description.scale),
      storage_(make_storage(description, Lora::border_for(description, builder), builder)),
      lora_(description, storage_->border(), builder) {
  for (const Projection& part : description.parts) {
    parts_.push_back({{outputs_, part.outputs}});
    outputs_ += part.outputs;
  }
  if (std::ranges::any_of(description.parts, &Projection::bias))
    biases_ = builder.empty({outputs_}).zero_();

  for (std::size_t i = 0; i < parts_.size(); ++i) {
    const Projection& projection = description.parts[i];
    Part& part = parts_[i];
    part.weight = storage_->add_weight(i, projection.module, builder);
    if (projection.bias) {
      part.bias =
          builder.add({projection.module + ".bias", Parameter::Role::bias,
                       builder.tuning().tunes(projection.module), part.outputs.of(biases_)});
    }
    lora_.add(projection, part.outputs, builder);
  }

  skinny_ = {.weights = storage_->weights(), .scale = scale_};
  for (const Part& part : parts_) skinny_.parts.push_back({part.outputs.rows});
  if (biases_.defined()) skinny_.biases = biases_.unsqueeze(0);
  lora_.add_to(skinny_);
}

bool Linear::is_skinny(const Pass& pass) const {
  return pass.decodes() && (pass.tile.rows <= ops::kFewRows || skinny_.weights.packed) &&
         ops::has_skinny_kernel(skinny_, options_.dtype().toScalarType());
}

void Linear::multiply_skinny(const Activations& input, ops::Fp8 quantized, const Tensor& output,
                             std::optional<ops::Activation> gate) const {
  if (!quantized.defined()) {
    quantized = storage_->new_codes(output.size(0), inputs_);
    ops::quantize_rows(input.values(), quantized);
  }
  ops::skinny_matmul(output, {input.values(), quantized}, skinny_, gate);
}

void Linear::forward(const Tensor& matrix, const Activations& input, const Tensor& output,
                     const Tensor& low_rank, const Pass& pass, const ops::Fp8& quantized) const {
  if (is_skinny(pass)) {
    multiply_skinny(input, quantized, output);
  } else {
    lora_.project_down(input, low_rank, pass);
    storage_->multiply(matrix, input, quantized, biases_, output);
  }
}

void Linear::multiply_back(const Tensor& matrix, const Activations& gradient, const Tensor& dx,
                           const Pass& pass, const ops::Fp8& quantized) const {
  storage_->multiply_back(matrix, gradient, quantized, lora_.drops(pass) ? 0 : margin(), dx);
  if (lora_.drops(pass)) lora_.add_dropped(gradient, dx, pass);
}

Tensor Linear::backward_input(const Tensor& matrix, const Activations& gradient,
                              const Tensor& low_rank, const Pass& pass) const {
  ops::low_rank(lora_.through_b(gradient, low_rank));
  Tensor dx = new_input_gradient(pass);
  multiply_back(matrix, gradient, dx, pass);
  return dx;
}

void Linear::backward_weights(const Activations& gradient, const Tensor& input,
                              const Pass& pass) const {
  lora_.backward_a(gradient, input, pass);
  for (const Part& part : parts_) {
    const auto dy = [&] { return part.outputs.columns_of(gradient.values()); };
    if (part.weight.gradient.defined())
      ops::add_product(part.weight.gradient_sum(), dy().t(), input, scale_);
    if (part.bias.gradient.defined())
      part.bias.gradient.add_(dy().sum(0, /*keepdim=*/false, at::kFloat), scale_);
  }
}

void Linear::apply(const Tensor& input, const Tensor& output, const Pass& pass) const {
  const Activations with_margin = new_input(pass);
  with_margin.values().copy_(input);
  forward(fetch(pass), with_margin, output, {}, pass);
}

Tensor Linear::with_low_rank(const Tensor& input, const Pass& pass) const {
  if (margin() == 0) return input;
  const Activations x = new_input(pass);
  ops::copy_rows(x.values(), input);
  lora_.project_down(x, {}, pass);
  return x.with_margin(margin());
}

Tensor Linear::apply_onto(const Tensor& input, const Tensor& addend, const Pass& pass) const {
  const Tensor x = with_low_rank(input, pass);
  Tensor output = new_output(pass);
  ops::biased_matmul(output, x, fetch(pass).narrow(0, 0, outputs_).t(), biases_, addend);
  return output;
}

Tensor Linear::apply_gelu(const Tensor& input, const Pass& pass) const {
  const Tensor x = with_low_rank(input, pass);
  Tensor output = new_output(pass);
  ops::gelu_matmul(output, x, fetch(pass).narrow(0, 0, outputs_).t(), biases_);
  return output;
}

Tensor Linear::apply_backward(const Tensor& input, const Tensor& gradient, const Pass& pass) const {
  const Tensor low_rank = new_low_rank(pass);
  if (low_rank.defined()) {
    const Activations with_margin = new_input(pass);
    with_margin.values().copy_(input);
    lora_.project_down(with_margin, low_rank, pass);
  }
  const Activations with_margin = new_gradient(pass);
  with_margin.values().copy_(gradient);
  Tensor input_gradient = backward_input(fetch(pass), with_margin, low_rank, pass);
  backward_weights(with_margin, input, pass);
  return input_gradient;
}

bool Linear::is_tuned() const {
  return std::ranges::any_of(parts_,
                             [](const Part& part) { return part.weight.tuned || part.bias.tuned; });
}

}  // namespace ftune
