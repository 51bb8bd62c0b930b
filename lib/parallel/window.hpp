#pragma once

#include <cstdint>
#include <vector>

#include "parallel/exchange.hpp"
#include "support/launcher.hpp"
#include "tensor/tensor.hpp"

namespace ftune {

// A rank's rows of a tensor. Cuts fall between the blocks of 256 elements that 8-bit moments have,
// so a checkpoint's state means the same under any number of ranks. The last ranks may get none.
Tile rows_of_rank(at::IntArrayRef shape, const Seat& seat);

// Memory that a model's units take turns in. A block is built on views of it, and so computes as it
// would on one rank; of each tensor, a rank keeps only its own rows for good.
//
// A unit travels as a slip from each rank, which has that rank's rows of every tensor in it:
//
//     own rows ⇄ slip ⇄ (collective) ⇄ slips [ranks, bytes] ⇄ window
class Window {
 public:
  Window(const Seat& seat, Units units, at::Device device);

  // While the model is built: an uninitialised view, and this rank's uninitialised rows of it or of
  // a part of it.
  Tensor new_view(std::int64_t unit, at::IntArrayRef shape, at::ScalarType type);
  Tensor split(std::int64_t unit, const Tensor& view);

  std::int64_t bytes() const { return memory_.numel(); }
  std::int64_t slip_bytes(std::int64_t unit) const { return units_[unit].slip_bytes; }
  std::int64_t largest_slip() const;

  // For weights.
  void write_slip(std::int64_t unit, const Tensor& slip) const;
  void fill_from(std::int64_t unit, const Tensor& slips) const;
  // For gradients. The first leaves the window zero.
  void empty_into(std::int64_t unit, const Tensor& slips) const;
  void add_slip(std::int64_t unit, const Tensor& slip) const;

  void clear() const { memory_.zero_(); }

 private:
  struct Piece {
    Tensor whole;
    Tensor own;
    std::int64_t rows_each;
    std::int64_t offset;  // In a slip.

    // [ranks, rows_each, ...]
    Tensor in(const Tensor& slips) const;
    Tensor own_in(const Tensor& slip) const;
    // Gives `visit` matching views of `whole` and of `slips`.
    void match(const Tensor& slips, void (*visit)(const Tensor&, const Tensor&)) const;
  };
  struct Unit {
    std::vector<Piece> pieces;
    std::int64_t window_bytes = 0;
    std::int64_t slip_bytes = 0;
  };

  Seat seat_;
  Tensor memory_;
  std::vector<Unit> units_;
};

}  // namespace ftune
