// A checkpoint of all weights in bf16 keeps the other 16 bits of each master with the optimizer's
// state: see tensor/split_master.hpp.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "weights/safetensors.hpp"

namespace ftune {

class StoredRemainders {
 public:
  static constexpr std::string_view kFile = "optimizer.safetensors";
  static constexpr std::string_view kPrefix = "remainder/";

  // Those that lie beside `weights`, if any do.
  explicit StoredRemainders(const TensorFiles& weights);

  // For some rows of the weight `name`, in their shape. Undefined if it has none.
  Tensor view(const std::string& name, Tile rows) const;
  void release(const std::string& name) const;

 private:
  bool has(const std::string& name) const;

  const TensorFiles* weights_;
  std::optional<TensorFiles> state_;
};

}  // namespace ftune
