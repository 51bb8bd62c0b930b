#pragma once

#include <memory>
#include <string>
#include <vector>

#include "objectives/objective.hpp"

namespace ftune {

class TaskMetrics;

// On rank 0.
struct Validation {
  std::vector<NamedValue> values;  // The objective's score comes first, and the task metrics last.
  std::string replies;             // A line of JSON for each.
};

// Measures the live model on the validation set. All ranks make the same calls.
class Validator {
 public:
  // All three must outlive it.
  Validator(const Setup& setup, const Engine& engine, Objective& objective);
  ~Validator();

  // With `names_step`, each line of replies begins with the step's number.
  Validation run(const Step& step, bool names_step);

 private:
  const Setup* setup_;
  const Engine* engine_;
  Objective* objective_;
  std::unique_ptr<TaskMetrics> task_metrics_;  // If the recipe has any.
};

}  // namespace ftune
