#include "planner/picture_memory.hpp"

#include <algorithm>

#include "model/vision/tower.hpp"

namespace ftune {

std::int64_t kept_token_bytes(const Setup& setup) {
  constexpr std::int64_t kSmallDataSet = std::int64_t{256} << 20;
  constexpr std::int64_t kMostForAStep = std::int64_t{4} << 30;
  const Model& model = setup.meta_model;
  if (!model.tower || !model.tower->is_frozen()) return 0;
  const Datasets& data = setup.data;
  const Dataset validation = data.validation.value_or(Dataset());
  const std::int64_t each_row =
      model.tower->tokens_for(
          std::max(data.train.most_picture_pixels(), validation.most_picture_pixels())) *
      (model.tower->taps() + 1) * model.description.width * model.embedding.value.element_size();

  const std::int64_t rows =
      (data.train.size() + validation.size()) / setup.objective.examples_per_row;
  const bool comes_again = setup.schedule.total_steps() > setup.schedule.steps_per_epoch();
  if (comes_again && rows * each_row <= kSmallDataSet) return rows * each_row;

  const auto& rollouts = setup.objective.rollouts;
  if (!rollouts && !setup.holds_reference()) return 0;
  const std::int64_t in_step =
      setup.schedule.largest_batch() / (rollouts ? rollouts->group_size : 1);
  // A rank that is dealt short rows has more than its even share, and a ring's end goes unused.
  const std::int64_t ranks = setup.recipe.distributed.ranks;
  const std::int64_t own = std::min(in_step, 2 * round_up(in_step, ranks) / ranks);
  return std::min((own + 1) * each_row, kMostForAStep);
}

std::int64_t picture_host_bytes(const Setup& setup) {
  if (!setup.data.pictures) return 0;
  return kept_token_bytes(setup) + static_cast<std::int64_t>(PictureLoader::kBudget);
}

}  // namespace ftune
