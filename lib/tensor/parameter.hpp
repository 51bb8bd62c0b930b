#pragma once

#include <string>

#include "tensor/tensor.hpp"

namespace ftune {

// A named weight. Copies of it share its tensors.
struct Parameter {
  enum class Role { matrix, bias, norm, lora_a, lora_b };

  std::string name;  // As transformers has it: model.layers.0.mlp.up_proj.weight
  Role role = Role::matrix;
  bool tuned = false;  // Whether the run changes it, rather than taking it from the base model.

  // What the model computes with. It may be a view into a larger matrix.
  Tensor value;
  // In fp32, where updates too small for `value` add up. It is `value` itself when that will do,
  // and undefined when nothing needs it.
  Tensor master;
  // In fp32, and defined only while the parameter is being trained.
  Tensor gradient;

  bool is_lora() const { return role == Role::lora_a || role == Role::lora_b; }

  void assign(const Tensor& source) const {
    if (!master.defined() || master.is_same(value)) {
      value.copy_(source);
    } else {
      value.copy_(master.copy_(source));
    }
  }
};

}  // namespace ftune
