// The steps that are made of others. The rest are in steps/.
#include "model/vision/steps.hpp"

#include <variant>

#include "model/vision/steps/kinds.hpp"
#include "ops/elementwise.hpp"

namespace ftune::vision {
namespace {

class ChainStep final : public Step {
 public:
  ChainStep(const Chain& chain, Builder& builder) {
    for (const StepDescription& step : chain) {
      steps_.push_back(make_step(step, builder));
      const auto* const gelu = std::get_if<Gelu>(&step.kind);
      is_tanh_gelu_.push_back(gelu != nullptr && gelu->tanh);
    }
  }

  Tensor forward(const Tensor& input, const Trip& trip) const override {
    return steps_.back()->forward(input_of_last(input, trip), trip);
  }
  Tensor forward_onto(const Tensor& input, const Tensor& addend, const Trip& trip) const override {
    return steps_.back()->forward_onto(input_of_last(input, trip), addend, trip);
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
    for (const StepPointer& step : steps_) inputs = step->outputs(inputs);
    return inputs;
  }

 private:
  Tensor input_of_last(Tensor x, const Trip& trip) const {
    const std::size_t last = steps_.size() - 1;
    for (std::size_t i = 0; i < last;) {
      const bool fuses = i + 1 < last && is_tanh_gelu_[i + 1];
      x = fuses ? steps_[i]->forward_gelu(x, trip) : steps_[i]->forward(x, trip);
      i += fuses ? 2 : 1;
    }
    return x;
  }

  std::vector<StepPointer> steps_;
  std::vector<bool> is_tanh_gelu_;
};

class ResidualStep final : public Step {
 public:
  ResidualStep(const Residual& residual, Builder& builder) : branch_(residual.branch, builder) {}

  Tensor forward(const Tensor& input, const Trip& trip) const override {
    return branch_.forward_onto(input, input, trip);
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
    for (const StepPointer& chain : chains_) {
      columns = {columns.first + columns.rows, chain->outputs(input.size(1))};
      ops::copy_rows(columns.columns_of(output), chain->forward(input, trip));
    }
    return output;
  }
  Tensor backward(const Tensor& input, const Tensor& gradient, const Trip& trip) const override {
    Tensor sum = scratch_like(input).zero_();
    Tile columns;
    for (const StepPointer& chain : chains_) {
      columns = {columns.first + columns.rows, chain->outputs(input.size(1))};
      sum.add_(chain->backward(input, copy_of(columns.columns_of(gradient)), trip));
    }
    return sum;
  }
  std::int64_t outputs(std::int64_t inputs) const override {
    std::int64_t all = 0;
    for (const StepPointer& chain : chains_) all += chain->outputs(inputs);
    return all;
  }

 private:
  std::vector<StepPointer> chains_;
};

}  // namespace

Tensor Step::forward_onto(const Tensor& input, const Tensor& addend, const Trip& trip) const {
  return forward(input, trip).add_(addend);
}

Tensor Step::forward_gelu(const Tensor& input, const Trip& trip) const {
  Tensor output = forward(input, trip);
  ops::gelu(output, /*tanh=*/true, output);
  return output;
}

StepPointer step_for(const Residual& residual, Builder& builder) {
  return std::make_unique<ResidualStep>(residual, builder);
}

StepPointer step_for(const Parallel& parallel, Builder& builder) {
  return std::make_unique<ParallelStep>(parallel, builder);
}

StepPointer make_step(const StepDescription& step, Builder& builder) {
  return std::visit([&](const auto& kind) { return step_for(kind, builder); }, step.kind);
}

StepPointer make_chain(const Chain& chain, Builder& builder) {
  return std::make_unique<ChainStep>(chain, builder);
}

}  // namespace ftune::vision
