#pragma once

#include <cstdint>
#include <string>

#include "recipe/recipe.hpp"
#include "support/files.hpp"

namespace ftune {

// What is known of a run before its first step, beyond its recipe.
struct RunSummary {
  std::string base_model;  // A Hub id or a folder. Of an adapter that goes on training, its base.
  bool adapter = false;
  std::string tuning;  // "LoRA of rank 16 on ..."
  std::string device;
  std::int64_t total_steps = 0;
  std::int64_t examples = 0;
  std::int64_t tokens = 0;
  std::int64_t validation_examples = 0;
  std::int64_t planned_bytes = 0;
  std::int64_t budget_bytes = 0;
  std::int64_t best_step = 0;  // Once there is one.
};

enum class RunState : std::uint8_t { training, stopped, failed, finished };

// summary.json. `adapter` is not kept: a model's own files tell that.
void write_summary(const Path& file, const RunSummary& summary, RunState state,
                   const Recipe& recipe);
RunSummary read_summary(const Path& file);
// Whether `file` says that its run has yet to end.
bool is_still_training(const Path& file);

}  // namespace ftune
