#include "model/untrained.hpp"

#include <algorithm>

namespace ftune {

std::vector<std::int32_t> untrained_tokens(const Model& model, std::span<const std::int32_t> ids) {
  constexpr double kAsGoodAsZero = 1e-6;
  const Parameter& embedding = model.held_table(model.description.embedding);
  const Parameter& head = model.held_table(model.description.head);
  const Tile own = embedding.own_rows();
  const auto is_own = [&](std::int64_t row) { return row >= 0 && row < own.rows; };
  const auto is_blank = [&](std::int64_t row) {
    return embedding.value[row].cpu().abs().max().item<double>() < kAsGoodAsZero;
  };
  const auto has_twin = [&](std::int64_t row) {
    const auto same_as = [&](std::int64_t other) {
      return is_own(other) && head.value[row].cpu().equal(head.value[other].cpu());
    };
    return same_as(row - 1) || same_as(row + 1);
  };

  std::vector<std::int32_t> untrained;
  std::ranges::copy_if(ids, std::back_inserter(untrained), [&](std::int32_t id) {
    const std::int64_t row = id - own.first;
    return model.world().any(
        is_own(row) && ((!embedding.tuned && is_blank(row)) || (!head.tuned && has_twin(row))));
  });
  return untrained;
}

}  // namespace ftune
