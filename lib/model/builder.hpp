#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "model/description.hpp"
#include "ops/norm.hpp"
#include "recipe/recipe.hpp"
#include "tensor/parameter.hpp"

namespace ftune {

// Which of a model's weights differ from the base model's, and whether they are still changing.
struct Tuning {
  std::optional<LoraRecipe> lora;  // Without it, all of them.
  bool training = false;

  // Whether the module's own weights are tuned.
  bool tunes(std::string_view module) const;
  // Whether it gets an adapter.
  bool adapts(std::string_view module) const;
};

// Makes a model's parameters while its blocks are constructed, and lists them.
class Builder {
 public:
  Builder(Tuning tuning, at::TensorOptions options)
      : tuning_(std::move(tuning)), options_(options) {}

  const Tuning& tuning() const { return tuning_; }
  const at::TensorOptions& options() const { return options_; }

  // In the type that the model computes in.
  Tensor empty(at::IntArrayRef shape) const;
  // In fp32 and zeroed; undefined unless the model is for training.
  Tensor gradient(at::IntArrayRef shape) const;

  // Lists `parameter`, with whatever a tuned one needs and doesn't have yet.
  Parameter add(Parameter parameter);
  ops::Norm add_norm(const NormDescription& norm);

  std::vector<Parameter> finish() && { return std::move(parameters_); }

 private:
  Tuning tuning_;
  at::TensorOptions options_;
  std::vector<Parameter> parameters_;
};

}  // namespace ftune
