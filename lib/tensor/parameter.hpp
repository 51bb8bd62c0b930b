#pragma once

#include <optional>
#include <string>

#include "tensor/split_master.hpp"
#include "tensor/tensor.hpp"

namespace ftune {

// A matrix's gradient, for ops/gradient_sum.hpp to add to.
struct GradientSum {
  Tensor values;  // fp32; or bf16, contiguous and in whole packs.
  // In bf16, an int64 scalar that counts the additions since it was zero, and keys their rounding.
  Tensor additions;

  bool in_bf16() const { return additions.defined(); }
};

// A named weight. Copies of it share its tensors.
struct Parameter {
  enum class Role { matrix, embedding, bias, norm, scale, constant, lora_a, lora_b, token_rows };

  std::string name;  // As transformers has it: model.layers.0.mlp.up_proj.weight
  Role role = Role::matrix;
  bool tuned = false;  // Whether the run changes it, rather than taking it from the base model.

  // What the model computes with. It may be a view into a larger matrix.
  Tensor value;
  // In fp32, where updates too small for `value` add up. It is `value` itself when that will do,
  // and undefined when nothing needs it or `remainder` takes its place.
  Tensor master;
  // Defined only while the parameter is being trained. In fp32, unless it has `additions`.
  Tensor gradient;

  bool stands_alone = true;  // Whether PEFT could save its module, and so lora.also_train name it.
  std::int64_t unit = 0;     // What it travels with between ranks: see parallel/exchange.hpp.
  std::optional<Shard> shard;  // Of all its tensors.
  bool on_host = false;        // Whether a GPU reads it from the memory of its host.
  double neutral = 0;          // What it is among random weights, unless it is a matrix.

  Tensor remainder;             // With a bf16 `value`, an fp32 master: see tensor/split_master.hpp.
  Tensor additions;             // See `GradientSum`.
  bool bf16_moments = false;    // Unless the optimizer's have 8 bits.
  bool offloads_state = false;  // Whether its training state may lie in host memory.
  bool stored_as_scalar = false;  // Whether files hold its one element with no dimensions.

  GradientSum gradient_sum() const { return {gradient, additions}; }
  // The fp32 master, which is a copy if it is split.
  Tensor exact() const { return remainder.defined() ? join_master(value, remainder) : master; }

  std::vector<std::int64_t> shape() const { return whole_shape(value, shard); }
  Tile own_rows() const { return {shard ? shard->first : 0, value.size(0)}; }
  bool is_lora() const { return role == Role::lora_a || role == Role::lora_b; }
  // Whether only an adapter has it, and no base model.
  bool is_of_adapter() const { return is_lora() || role == Role::token_rows; }

  // Sets some of its own rows, from as many of any type on any device.
  void assign(const Tensor& source, Tile rows) const {
    const Tensor moved = source.to(value.device());
    if (remainder.defined()) return split_master(moved, rows.of(value), rows.of(remainder));
    if (master.defined() && !master.is_same(value)) rows.of(master).copy_(moved);
    rows.of(value).copy_(moved);
  }
  void assign(const Tensor& source) const { assign(source, {0, value.size(0)}); }
};

}  // namespace ftune
