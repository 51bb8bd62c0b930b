// The checks of `ftune verify`. docs/checkpoints.md says how to read them.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "recipe/recipe.hpp"
#include "run/trainer.hpp"

namespace ftune {

struct Subject {
  Path exported;    // What is checked,
  Path checkpoint;  // against the live model's logits in here.
  Recipe recipe;
  at::TensorOptions options;
  World world;  // All of it runs each check, and rank 0 has the verdict.
};

struct Check {
  enum class Status : std::uint8_t { passed, failed, inconclusive, not_run };

  std::string name;
  Status status = Status::not_run;
  std::optional<double> value;
  std::optional<double> threshold;
  // Beside the KL from transformers: the same for the untrained model, which is all rounding, and
  // the KL that training made.
  std::optional<double> untrained_kl;
  std::optional<double> training_kl;
  std::string note;
};

// The live model against the export, loaded in ftune.
Check check_reload(const Subject& subject);

// The live model against the export, loaded in transformers and PEFT.
Check check_transformers(const Subject& subject);

// Three steps after a save and a resume against the same three unbroken. `disturb` is given the
// resumed trainer first, so that a test can plant a fault.
Check check_resume(const Subject& subject, const std::function<void(const Trainer&)>& disturb = {});

std::vector<Check> all_checks(const Subject& subject);

// Whether one failed, or couldn't run.
bool any_missed(const std::vector<Check>& checks);
// The same of what `to_json` wrote to a file, and true if that is missing.
bool any_missed(const Path& file);

std::string to_table(const std::vector<Check>& checks);
std::string to_json(const std::vector<Check>& checks);

}  // namespace ftune
