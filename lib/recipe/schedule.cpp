#include "recipe/schedule.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace ftune {
namespace {

double warmup_length(const LrSchedulerRecipe& schedule, double total) {
  if (schedule.warmup_ratio) return std::ceil(total * *schedule.warmup_ratio);
  if (schedule.warmup_steps) return static_cast<double>(*schedule.warmup_steps);
  return std::min(1000.0, std::floor(total / 10));
}

}  // namespace

double learning_rate(const Recipe& recipe, std::int64_t step, std::int64_t total_steps) {
  const LrSchedulerRecipe& schedule = recipe.lr_scheduler;
  const double peak = recipe.optimizer.lr;
  const auto done = static_cast<double>(step - 1);
  const auto total = static_cast<double>(total_steps);
  const double warmup = warmup_length(schedule, total);
  if (done < warmup) return schedule.start_lr + (peak - schedule.start_lr) * (done / warmup);
  if (schedule.type == LrCurve::constant) return peak;

  const double progress = std::min(1.0, (done - warmup) / std::max(1.0, total - warmup));
  const double height = schedule.type == LrCurve::linear
                            ? 1 - progress
                            : (1 + std::cos(std::numbers::pi * progress)) / 2;
  return std::lerp(schedule.min_lr, peak, height);
}

}  // namespace ftune
