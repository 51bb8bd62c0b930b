#include "model/vision/steps.hpp"

#include <cmath>
#include <type_traits>
#include <utility>

#include <ATen/ops/mean.h>

#include "model/linear/linear.hpp"
#include "ops/attention.hpp"
#include "ops/axial_rope.hpp"
#include "ops/dispatch.hpp"
#include "ops/encoder.hpp"
#include "ops/gate.hpp"
#include "ops/matmul.hpp"
#include "ops/rows.hpp"
#include "tensor/device.hpp"

namespace ftune::vision {
namespace {

using Pointer = std::unique_ptr<const Step>;
using Role = Parameter::Role;

Parameter add_weight(const std::string& module, const std::string& name, Role role,
                     at::IntArrayRef shape, Builder& builder) {
  return builder.add({.name = module + "." + name,
                      .role = role,
                      .tuned = builder.tuning().tunes(module),
                      .value = builder.empty(shape),
                      .neutral = role == Role::norm ? 1.0 : 0.0});
}

Tensor copy_of(const Tensor& matrix) {
  Tensor copy = scratch_like(matrix);
  ops::copy_rows(copy, matrix);
  return copy;
}

Tensor new_rows(const Tensor& like, std::int64_t width) {
  return scratch({like.size(0), width}, like.options());
}

// For what has no kernel of ours. The plan leaves room for a few fp32 copies of `sample`.
void in_aten(std::string_view op, const Tensor& sample, const std::function<void()>& work) {
  ops::dispatch(op, sample, {false, ops::fp32_copies(3, sample)}, work,
                [](kernels::Stream /*stream*/) {});
}

class LinearStep final : public Step {
 public:
  LinearStep(const LinearDescription& described, Builder& builder) : linear_(described, builder) {}

  Tensor forward(const Tensor& input, const Trip& trip) const override {
    const Pass pass = trip.pass_of(input);
    Tensor output = linear_.new_output(pass);
    if (linear_.margin() > 0) {
      linear_.apply(input, output, pass);
    } else {
      linear_.forward(linear_.fetch(pass), Activations(input), output, {}, pass);
    }
    return output;
  }
  Tensor backward(const Tensor& input, const Tensor& gradient, const Trip& trip) const override {
    return linear_.apply_backward(input, gradient, trip.pass_of(input));
  }
  std::int64_t outputs(std::int64_t /*inputs*/) const override { return linear_.outputs(); }

 private:
  Linear linear_;
};

class ProductStep final : public Step {
 public:
  ProductStep(const Product& product, Builder& builder)
      : weight_(add_weight(product.module, product.weight, Role::matrix, product.shape, builder)),
        transposed_(product.transposed) {
    if (product.bias) bias_ = add_weight(product.module, "bias", Role::bias, {outputs(0)}, builder);
  }

  Tensor forward(const Tensor& input, const Trip& /*trip*/) const override {
    Tensor output = new_rows(input, outputs(0));
    if (bias_.value.defined()) output.copy_(bias_.value);
    ops::matmul(output, input, matrix().t(), {.keep = bias_.value.defined() ? 1.0 : 0.0});
    return output;
  }
  Tensor backward(const Tensor& input, const Tensor& gradient,
                  const Trip& /*trip*/) const override {
    if (const Tensor& sum = weight_.gradient; sum.defined()) {
      ops::matmul(sum.flatten(1), (transposed_ ? input : gradient).t(),
                  transposed_ ? gradient : input, {.keep = 1});
    }
    if (bias_.gradient.defined())
      bias_.gradient.add_(gradient.sum(0, /*keepdim=*/false, at::kFloat));
    Tensor input_gradient = scratch_like(input);
    ops::matmul(input_gradient, gradient, matrix());
    return input_gradient;
  }
  std::int64_t outputs(std::int64_t /*inputs*/) const override { return matrix().size(0); }

 private:
  // [outputs, inputs]
  Tensor matrix() const { return transposed_ ? weight_.value.t() : weight_.value.flatten(1); }

  Parameter weight_;
  Parameter bias_;
  bool transposed_;
};

class PositionsStep final : public Step {
 public:
  PositionsStep(const Positions& table, Builder& builder)
      : described_(table),
        table_(add_weight(table.module, table.weight, Role::embedding,
                          table.kind == Positions::Kind::by_axis
                              ? std::vector<std::int64_t>{2, table.side, table.width}
                              : std::vector<std::int64_t>{table.side * table.side, table.width},
                          builder)) {}

  Tensor forward(const Tensor& input, const Trip& trip) const override {
    const Tensor sum = scratch(input.sizes(), input.options().dtype(at::kFloat)).copy_(input);
    for (const auto& [rows, weights] : table_terms(described_, trip.grid, input.device())) {
      const Tensor gathered = ops::gather_rows(flat(table_.value), rows);
      sum.addcmul_(ops::as_type(gathered, at::kFloat), weights);
    }
    return ops::as_type(sum, input.scalar_type());
  }
  Tensor backward(const Tensor& input, const Tensor& gradient, const Trip& trip) const override {
    if (table_.gradient.defined()) {
      const Tensor term = scratch(input.sizes(), table_.gradient.options());
      for (const auto& [rows, weights] : table_terms(described_, trip.grid, input.device()))
        ops::add_rows(flat(table_.gradient), rows, term.copy_(gradient).mul_(weights));
    }
    return copy_of(gradient);
  }

 private:
  Tensor flat(const Tensor& table) const { return table.view({-1, described_.width}); }

  Positions described_;
  Parameter table_;
};

class LayerNormStep final : public Step {
 public:
  LayerNormStep(const LayerNorm& norm, Builder& builder)
      : norm_{add_weight(norm.module, "weight", Role::norm, {norm.width}, builder),
              add_weight(norm.module, "bias", Role::bias, {norm.width}, builder), norm.epsilon} {}

  Tensor forward(const Tensor& input, const Trip& /*trip*/) const override {
    return ops::layer_norm(input, norm_);
  }
  Tensor backward(const Tensor& input, const Tensor& gradient,
                  const Trip& /*trip*/) const override {
    return ops::layer_norm_backward(input, norm_, gradient);
  }

 private:
  ops::LayerNorm norm_;
};

class RmsNormStep final : public Step {
 public:
  RmsNormStep(const NormDescription& norm, Builder& builder) : norm_(builder.add_norm(norm)) {}

  Tensor forward(const Tensor& input, const Trip& /*trip*/) const override {
    Tensor output = scratch_like(input);
    ops::add_norm(by_head(input), {}, norm_, by_head(output));
    return output;
  }
  Tensor backward(const Tensor& input, const Tensor& gradient,
                  const Trip& /*trip*/) const override {
    Tensor sum = scratch_like(input).zero_();
    ops::add_norm_backward(by_head(input), norm_, by_head(copy_of(gradient)), by_head(sum));
    return sum;
  }

 private:
  Tensor by_head(const Tensor& matrix) const { return matrix.view({-1, norm_.weight.size(0)}); }

  ops::Norm norm_;
};

class GeluStep final : public Step {
 public:
  GeluStep(const Gelu& gelu, Builder& /*builder*/) : tanh_(gelu.tanh) {}

  Tensor forward(const Tensor& input, const Trip& /*trip*/) const override {
    return ops::gelu(input, tanh_);
  }
  Tensor backward(const Tensor& input, const Tensor& gradient,
                  const Trip& /*trip*/) const override {
    return ops::gelu(input, tanh_, gradient);
  }

 private:
  bool tanh_;
};

class GatedGeluStep final : public Step {
 public:
  GatedGeluStep(const GatedGelu& /*gelu*/, Builder& /*builder*/) {}

  Tensor forward(const Tensor& input, const Trip& /*trip*/) const override {
    Tensor output = new_rows(input, outputs(input.size(1)));
    ops::gate(ops::Activation::gelu_tanh, input, output);
    return output;
  }
  Tensor backward(const Tensor& input, const Tensor& gradient,
                  const Trip& /*trip*/) const override {
    Tensor input_gradient = scratch_like(input);
    ops::gate_backward(ops::Activation::gelu_tanh, input, gradient, input_gradient, {});
    return input_gradient;
  }
  std::int64_t outputs(std::int64_t inputs) const override { return inputs / 2; }
};

class ClampStep final : public Step {
 public:
  ClampStep(const Clamp& clamp, Builder& builder)
      : least_(builder.add_scalar(clamp.prefix + "_min", -INFINITY)),
        most_(builder.add_scalar(clamp.prefix + "_max", INFINITY)) {}

  Tensor forward(const Tensor& input, const Trip& /*trip*/) const override {
    Tensor output = scratch_like(input);
    in_aten("clamp", input,
            [&] { output.copy_(input.to(at::kFloat).clamp_min(least_).clamp_max(most_)); });
    return output;
  }
  Tensor backward(const Tensor& input, const Tensor& gradient,
                  const Trip& /*trip*/) const override {
    Tensor result = copy_of(gradient);
    in_aten("clamp", input, [&] { result.masked_fill_((input < least_) | (input > most_), 0); });
    return result;
  }

 private:
  Tensor least_;
  Tensor most_;
};

class StandardizeStep final : public Step {
 public:
  StandardizeStep(const Standardize& described, Builder& builder)
      : bias_(builder.add_constant(described.bias, {described.width})),
        scale_(builder.add_constant(described.scale, {described.width}, /*neutral=*/1)),
        factor_(described.factor) {}

  Tensor forward(const Tensor& input, const Trip& /*trip*/) const override {
    Tensor output = scratch_like(input);
    in_aten("standardize", input,
            [&] { output.copy_((input.to(at::kFloat) * factor_ - bias_) * scale_); });
    return output;
  }
  Tensor backward(const Tensor& input, const Tensor& gradient,
                  const Trip& /*trip*/) const override {
    Tensor result = scratch_like(input);
    in_aten("standardize", input, [&] { result.copy_(gradient * (scale_ * factor_)); });
    return result;
  }

 private:
  Tensor bias_;
  Tensor scale_;
  double factor_;
};

class AttentionStep final : public Step {
 public:
  AttentionStep(const SelfAttention& shape, Builder& builder) : shape_(shape) {
    if (shape.rope == SelfAttention::Rope::none) return;
    const bool columns_first = shape.rope == SelfAttention::Rope::columns_then_rows;
    const std::int64_t each = shape.head_size / 4;
    std::vector<std::int64_t> axes;
    std::vector<float> frequencies;
    for (std::int64_t pair = 0; pair < 2 * each; ++pair) {
      axes.push_back((pair < each) == columns_first ? 1 : 0);
      frequencies.push_back(1 /
                            std::pow(static_cast<float>(shape.theta),
                                     static_cast<float>(pair % each) / static_cast<float>(each)));
    }
    const at::Device device = builder.options().device();
    rotation_ = {.axes = upload(axes, device),
                 .frequencies = upload(frequencies, device),
                 .parts = columns_first ? 2 : 1};
  }

  Tensor forward(const Tensor& input, const Trip& trip) const override {
    return attend(rotated(input, trip), trip).output.flatten(1);
  }
  Tensor backward(const Tensor& input, const Tensor& gradient, const Trip& trip) const override {
    const ops::Heads heads = rotated(input, trip);
    const ops::AttentionOutput attended = attend(heads, trip);
    Tensor result = scratch_like(input);
    ops::attention_backward(heads, masking(trip), attended, by_head(gradient), split(result));
    if (rotation_.axes.defined()) rotate(queries_and_keys(result), trip, /*backward=*/true);
    return result;
  }
  std::int64_t outputs(std::int64_t /*inputs*/) const override {
    return shape_.heads * shape_.head_size;
  }

 private:
  Tensor by_head(const Tensor& flat) const { return flat.unflatten(1, {-1, shape_.head_size}); }
  Tensor queries_and_keys(const Tensor& flat) const {
    return flat.narrow(1, 0, (shape_.heads + shape_.kv_heads) * shape_.head_size);
  }
  ops::Heads split(const Tensor& flat) const {
    const auto parts =
        by_head(flat).split_with_sizes({shape_.heads, shape_.kv_heads, shape_.kv_heads}, 1);
    return {parts[0], parts[1], parts[2]};
  }
  void rotate(const Tensor& flat, const Trip& trip, bool backward) const {
    ops::AxialRotation rotation = rotation_;
    rotation.positions = trip.places;
    ops::axial_rope(by_head(flat), rotation, backward);
  }
  ops::Heads rotated(const Tensor& input, const Trip& trip) const {
    if (!rotation_.axes.defined()) return split(input);
    const Tensor both = copy_of(queries_and_keys(input));
    rotate(both, trip, /*backward=*/false);
    return {by_head(both).slice(1, 0, shape_.heads), by_head(both).slice(1, shape_.heads),
            split(input).values};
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

class MergeStep final : public Step {
 public:
  MergeStep(const Merge& merge, Builder& /*builder*/) : averages_(merge.averages) {}

  Tensor forward(const Tensor& input, const Trip& trip) const override {
    const Tensor squares = trip.grid.squares(input);
    const std::int64_t tokens = squares.size(0) * squares.size(1);
    if (!averages_) return scratch_like(squares).copy_(squares).view({tokens, -1});
    Tensor means = scratch({squares.size(0), squares.size(1), input.size(1)}, input.options());
    if (!input.is_meta()) at::mean_out(means, squares, at::IntArrayRef{2, 3});
    return means.view({tokens, -1});
  }
  Tensor backward(const Tensor& input, const Tensor& gradient, const Trip& trip) const override {
    Tensor result = scratch_like(input);
    const Tensor squares = trip.grid.squares(result);
    const std::int64_t side = averages_ ? 1 : trip.grid.merge;
    squares.copy_(gradient.view({squares.size(0), squares.size(1), side, side, -1}));
    if (averages_) result.div_(trip.grid.merge * trip.grid.merge);
    return result;
  }

 private:
  bool averages_;
};

class ChainStep final : public Step {
 public:
  ChainStep(const Chain& chain, Builder& builder) {
    for (const StepDescription& step : chain) steps_.push_back(make_step(step, builder));
  }

  Tensor forward(const Tensor& input, const Trip& trip) const override {
    Tensor x = input;
    for (const Pointer& step : steps_) x = step->forward(x, trip);
    return x;
  }
  Tensor backward(const Tensor& input, const Tensor& gradient, const Trip& trip) const override {
    std::vector<Tensor> inputs{input};
    for (std::size_t i = 0; i + 1 < steps_.size(); ++i)
      inputs.push_back(steps_[i]->forward(inputs.back(), trip));
    Tensor result = gradient;
    for (; !inputs.empty(); inputs.pop_back())
      result = steps_[inputs.size() - 1]->backward(inputs.back(), result, trip);
    return result;
  }
  std::int64_t outputs(std::int64_t inputs) const override {
    for (const Pointer& step : steps_) inputs = step->outputs(inputs);
    return inputs;
  }

 private:
  std::vector<Pointer> steps_;
};

class ResidualStep final : public Step {
 public:
  ResidualStep(const Residual& residual, Builder& builder) : branch_(residual.branch, builder) {}

  Tensor forward(const Tensor& input, const Trip& trip) const override {
    return branch_.forward(input, trip).add_(input);
  }
  Tensor backward(const Tensor& input, const Tensor& gradient, const Trip& trip) const override {
    return branch_.backward(input, gradient, trip).add_(gradient);
  }

 private:
  ChainStep branch_;
};

class ParallelStep final : public Step {
 public:
  ParallelStep(const Parallel& parallel, Builder& builder) {
    for (const Chain& chain : parallel.chains) chains_.push_back(make_chain(chain, builder));
  }

  Tensor forward(const Tensor& input, const Trip& trip) const override {
    Tensor output = new_rows(input, outputs(input.size(1)));
    Tile columns;
    for (const Pointer& chain : chains_) {
      columns = {columns.first + columns.rows, chain->outputs(input.size(1))};
      ops::copy_rows(columns.columns_of(output), chain->forward(input, trip));
    }
    return output;
  }
  Tensor backward(const Tensor& input, const Tensor& gradient, const Trip& trip) const override {
    Tensor sum = scratch_like(input).zero_();
    Tile columns;
    for (const Pointer& chain : chains_) {
      columns = {columns.first + columns.rows, chain->outputs(input.size(1))};
      sum.add_(chain->backward(input, copy_of(columns.columns_of(gradient)), trip));
    }
    return sum;
  }
  std::int64_t outputs(std::int64_t inputs) const override {
    std::int64_t all = 0;
    for (const Pointer& chain : chains_) all += chain->outputs(inputs);
    return all;
  }

 private:
  std::vector<Pointer> chains_;
};

// Makes the one of `Kinds` that is constructed from `described`.
template <typename Kind, typename... Kinds, typename Described>
Pointer make_one_of(const Described& described, Builder& builder) {
  if constexpr (std::is_constructible_v<Kind, const Described&, Builder&>) {
    return std::make_unique<Kind>(described, builder);
  } else {
    return make_one_of<Kinds...>(described, builder);
  }
}

}  // namespace

Pointer make_step(const StepDescription& step, Builder& builder) {
  return std::visit(
      [&](const auto& described) {
        return make_one_of<LinearStep, RmsNormStep, ProductStep, PositionsStep, LayerNormStep,
                           GeluStep, GatedGeluStep, ClampStep, StandardizeStep, AttentionStep,
                           MergeStep, ResidualStep, ParallelStep>(described, builder);
      },
      step.kind);
}

Pointer make_chain(const Chain& chain, Builder& builder) {
  return std::make_unique<ChainStep>(chain, builder);
}

}  // namespace ftune::vision
