#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>

namespace ftune {

using at::Tensor;

// Says that a tensor is this rank's rows of a larger one.
struct Shard {
  std::int64_t first = 0;
  std::int64_t whole_rows = 0;
};

inline std::vector<std::int64_t> whole_shape(const Tensor& tensor,
                                             const std::optional<Shard>& shard) {
  std::vector<std::int64_t> shape = tensor.sizes().vec();
  if (shard) shape.front() = shard->whole_rows;
  return shape;
}

struct NamedTensor {
  std::string name;
  Tensor tensor;
  std::optional<Shard> shard;
};

constexpr std::int64_t round_up(std::int64_t amount, std::int64_t unit) {
  return (amount + unit - 1) / unit * unit;
}

// An uninitialised tensor that won't outlive the running pass: from the arena (tensor/arena.hpp),
// if the pass has one. Which calls are made, and in what order, must not depend on the batch.
Tensor scratch(at::IntArrayRef shape, const at::TensorOptions& options);

inline Tensor scratch_like(const Tensor& tensor) {
  return scratch(tensor.sizes(), tensor.options());
}

// Some neighbouring rows.
struct Tile {
  std::int64_t first = 0;
  std::int64_t rows = 0;

  Tensor of(const Tensor& whole) const {
    return whole.defined() ? whole.narrow(0, first, rows) : whole;
  }
  Tensor columns_of(const Tensor& matrix) const { return matrix.narrow(1, first, rows); }
};

// Calls `body` for each tile of `rows`, which is at least 1. The calls share their scratch memory,
// so none of it may outlive a call.
void for_each_tile(std::int64_t rows, std::int64_t tile_rows,
                   const std::function<void(Tile)>& body);

// A matrix [tokens, width] with spare columns after each row. A LoRA layer puts its low-rank
// product there, and so gets the base product and the adapter's from one multiplication.
class Activations {
 public:
  // Uninitialised scratch memory.
  Activations(std::int64_t tokens, std::int64_t width, std::int64_t margin,
              at::TensorOptions options)
      : width_(width), storage_(scratch({tokens, width + margin}, options)) {}

  // These values, with no margin.
  explicit Activations(const Tensor& values) : width_(values.size(1)), storage_(values) {}

  Activations rows(Tile tile) const {
    Activations part = *this;
    part.storage_ = tile.of(storage_);
    return part;
  }

  Tensor values() const { return with_margin(0); }
  Tensor margin(std::int64_t columns) const { return storage_.narrow(1, width_, columns); }
  Tensor with_margin(std::int64_t columns) const { return storage_.narrow(1, 0, width_ + columns); }

 private:
  std::int64_t width_;
  Tensor storage_;
};

}  // namespace ftune
