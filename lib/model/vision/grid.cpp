#include "model/vision/grid.hpp"

#include <algorithm>
#include <vector>

#include "tensor/device.hpp"

namespace ftune::vision {
namespace {

using Weighted = std::pair<std::int64_t, float>;

// One of the two rows between which `index` of `count` falls. In fp32, as transformers has it.
Weighted neighbour(std::int64_t index, std::int64_t count, std::int64_t side, bool upper) {
  const float place = static_cast<float>(index * (side - 1)) /
                      static_cast<float>(std::max<std::int64_t>(count - 1, 1));
  const auto lower = static_cast<std::int64_t>(place);
  const float beyond = place - static_cast<float>(lower);
  return upper ? Weighted{std::min(lower + 1, side - 1), beyond} : Weighted{lower, 1 - beyond};
}

Weighted term_of(const Positions& table, const Grid& grid, std::int64_t patch, int term) {
  const auto [row, column] = grid.place_of(patch);
  if (table.kind == Positions::Kind::grid) return {row * table.side + column, 1.0F};
  if (table.kind == Positions::Kind::by_axis) return {term == 0 ? column : table.side + row, 1.0F};
  const Weighted down = neighbour(row, grid.rows, table.side, term / 2 == 1);
  const Weighted across = neighbour(column, grid.columns, table.side, term % 2 == 1);
  return {down.first * table.side + across.first, down.second * across.second};
}

}  // namespace

std::pair<std::int64_t, std::int64_t> Grid::place_of(std::int64_t patch) const {
  if (!by_token) return {patch / columns, patch % columns};
  const std::int64_t token = patch / (merge * merge);
  const std::int64_t across = columns / merge;
  return {token / across * merge + patch / merge % merge, token % across * merge + patch % merge};
}

Tensor Grid::squares(const Tensor& matrix) const {
  if (by_token) return matrix.view({rows / merge, columns / merge, merge, merge, -1});
  return matrix.view({rows / merge, merge, columns / merge, merge, -1}).transpose(1, 2);
}

Segments segments_of(std::span<const Grid> views, at::Device device) {
  std::vector<std::int32_t> starts{0};
  for (const Grid& grid : views)
    starts.push_back(starts.back() + static_cast<std::int32_t>(grid.patches()));
  return {std::move(starts), device};
}

Tensor places_of(std::span<const Grid> views, at::Device device) {
  std::vector<std::int64_t> both;
  std::vector<std::int64_t> columns;
  for (const Grid& grid : views) {
    for (std::int64_t patch = 0; patch < grid.patches(); ++patch) {
      const auto [row, column] = grid.place_of(patch);
      both.push_back(row);
      columns.push_back(column);
    }
  }
  both.insert(both.end(), columns.begin(), columns.end());
  return upload(both, device).view({2, -1});
}

ops::RowBlend blend_for(const Positions& table, std::span<const Grid> views, at::Device device) {
  const int unstretched = table.kind == Positions::Kind::by_axis ? 2 : 1;
  const int terms = table.kind == Positions::Kind::interpolated ? 4 : unstretched;
  std::vector<std::int64_t> rows;
  std::vector<float> weights;
  for (int term = 0; term < terms; ++term) {
    for (const Grid& grid : views) {
      for (std::int64_t patch = 0; patch < grid.patches(); ++patch) {
        const auto [row, weight] = term_of(table, grid, patch, term);
        rows.push_back(row);
        weights.push_back(weight);
      }
    }
  }
  return {upload(rows, device).view({terms, -1}), upload(weights, device).view({terms, -1})};
}

}  // namespace ftune::vision
