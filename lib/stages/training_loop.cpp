#include "stages/training_loop.hpp"

#include "engine/optimizer.hpp"
#include "recipe/schedule.hpp"
#include "report/metrics.hpp"
#include "report/progress.hpp"
#include "support/log.hpp"
#include "support/stopwatch.hpp"
#include "tensor/device.hpp"

namespace ftune {

void train(const Model& model, const Objective& objective, const StepSchedule& schedule,
           const Recipe& recipe, const RunFolder& folder) {
  const Optimizer optimizer(model.parameters, recipe.optimizer);
  MetricsFile metrics_file(folder.metrics());
  Progress progress(schedule.total_steps(), recipe.step_scheduler.log_every_steps);

  Stopwatch stopwatch;
  for (std::int64_t step = 1; step <= schedule.total_steps(); ++step) {
    const double rate = learning_rate(recipe, step, schedule.total_steps());
    const StepLoss loss = objective.accumulate(model, step);
    const ops::Verdict verdict = optimizer.update(rate, loss.loss);

    StepMetrics metrics{.step = step,
                        .loss = loss.loss.item<double>(),
                        .grad_norm = verdict.gradient_norm.item<double>(),
                        .lr = rate,
                        .tokens = loss.tokens,
                        .target_tokens = loss.target_tokens,
                        .tokens_per_s = static_cast<double>(loss.tokens) / stopwatch.seconds(),
                        .skipped = verdict.applied.item<double>() == 0};
    if (metrics.skipped) log::warn("step {} is not finite, so it was skipped", step);
    if (schedule.is_due(recipe.step_scheduler.val_every_steps, step)) {
      metrics.val_loss = objective.validate(model);
    }
    stopwatch = {};
    metrics.peak_memory_bytes = peak_memory(model.device());
    metrics_file.add(metrics);
    progress.show(metrics);
  }
}

}  // namespace ftune
