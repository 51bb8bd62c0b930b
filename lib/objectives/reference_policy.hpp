#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "model/model.hpp"
#include "weights/folder.hpp"

namespace ftune {

// The model as the run began: a copy of the weights that training changes, which trades places with
// them while it is used. So one mechanism serves new adapters, trained ones and whole models.
class ReferencePolicy {
 public:
  // From the checkpoint `saved`, or without one a copy of `model` as it is.
  ReferencePolicy(const Model& model, const std::optional<Path>& saved);

  // Runs `work` with the model as the reference. However that ends, the model is then as it was.
  void stand_in(const std::function<void()>& work) const;

  // What a checkpoint holds of it.
  OutputFile file() const;

 private:
  void trade_places() const;

  std::vector<Tensor> live_;
  std::vector<NamedTensor> kept_;
};

}  // namespace ftune
