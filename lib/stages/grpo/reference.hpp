#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "model/model.hpp"
#include "recipe/recipe.hpp"

namespace ftune {

inline bool needs_reference(const Recipe& recipe) {
  return recipe.grpo && (recipe.grpo->beta > 0 || recipe.grpo->max_kl);
}

// The model as the run began: a copy of the weights that training changes, which trades places with
// them while it is used. So one mechanism serves new adapters, trained ones and whole models.
class ReferencePolicy {
 public:
  // What it would take for these, which may be on the meta device.
  static std::int64_t bytes(std::span<const Parameter> parameters);

  explicit ReferencePolicy(const Model& model);

  // Runs `work` with the model as the reference. However that ends, the model is then as it was.
  void stand_in(const std::function<void()>& work) const;

  // All that must survive a resume, which copies into these tensors.
  const std::vector<NamedTensor>& state() const { return kept_; }

 private:
  void trade_places() const;

  std::vector<Tensor> live_;
  std::vector<NamedTensor> kept_;
};

}  // namespace ftune
