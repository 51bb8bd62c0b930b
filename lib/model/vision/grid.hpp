// Where a view's patches lie, and the tensors that follow from that alone.
#pragma once

#include <cstdint>
#include <span>
#include <utility>

#include "model/vision/description.hpp"
#include "ops/blend_rows.hpp"
#include "tensor/batch.hpp"
#include "tensor/tensor.hpp"

namespace ftune::vision {

struct Grid {
  std::int64_t rows = 0;  // In patches.
  std::int64_t columns = 0;
  std::int64_t merge = 1;
  bool by_token = false;  // Whether each token's patches come together, rather than row by row.

  bool operator==(const Grid&) const = default;
  std::int64_t patches() const { return rows * columns; }
  std::int64_t tokens() const { return patches() / (merge * merge); }
  // The row and the column of a patch.
  std::pair<std::int64_t, std::int64_t> place_of(std::int64_t patch) const;
  // `matrix`, with a row for each patch, as [token rows, token columns, merge, merge, width].
  Tensor squares(const Tensor& matrix) const;
};

// These take the views' patches one view after another.
Segments segments_of(std::span<const Grid> views, at::Device device);
// int64 [2, patches]: the row and the column of each.
Tensor places_of(std::span<const Grid> views, at::Device device);
// Which rows of the table make up each one's learned position.
ops::RowBlend blend_for(const Positions& table, std::span<const Grid> views, at::Device device);

}  // namespace ftune::vision
