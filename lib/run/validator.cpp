#include "run/validator.hpp"

#include <algorithm>
#include <iterator>

#include "run/task_metrics.hpp"

namespace ftune {

Validator::Validator(const Setup& setup, const Engine& engine, Objective& objective)
    : setup_(&setup),
      engine_(&engine),
      objective_(&objective),
      task_metrics_(setup.data.questions ? std::make_unique<TaskMetrics>(setup, engine) : nullptr) {
}

Validator::~Validator() = default;

Validation Validator::run(const Step& step, bool names_step) {
  Validation validation;
  std::vector<NamedValue>& values = validation.values;
  values.push_back(
      {std::string(setup_->objective.validation.field), objective_->validate(*engine_, step)});
  std::ranges::copy(objective_->validation_metrics(), std::back_inserter(values));
  if (!task_metrics_) return validation;

  const TaskMetrics::Result task = task_metrics_->measure(step);
  std::ranges::copy(task.means, std::back_inserter(values));
  for (const Json& reply : task.replies) {
    Json line = names_step ? Json{{"step", step.number}} : Json::object();
    line.update(reply);
    validation.replies += line.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
  }
  return validation;
}

}  // namespace ftune
