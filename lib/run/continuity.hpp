// What makes a resumed run the same run, and what to say when it isn't.
#pragma once

#include <future>
#include <optional>

#include "checkpoint/record.hpp"
#include "setup/setup.hpp"

namespace ftune {

// For training, from the start or from where `checkpoint`, which has `record`, is in its data.
Setup set_up_training(const Recipe& recipe, at::ScalarType type, const World& world,
                      const RunRecord& record, const std::optional<Path>& checkpoint);

// The local files and folders that the run reads.
std::vector<Path> input_paths(const Setup& setup);

// Hashes of all that the run reads. The base weights are gone through in the background.
std::shared_future<Facts> hash_inputs(const Setup& setup);

// All else that decides the bytes of a step.
Facts environment_facts(const at::TensorOptions& options);

// Whether the run ends with `checkpoint`: at its last step, or by stopping early.
bool has_no_step_left(const Setup& setup, const Path& checkpoint);

// Logs how the run differs from the one that saved `checkpoint`. Throws InputError, naming it, for
// what would not be the same run, and if no step is left, for all that could have changed a step.
void check_continuity(const Setup& setup, const Facts& inputs, const Path& checkpoint,
                      bool allow_changed_data);

// Whether validation scores from before can be compared with those to come.
bool validates_alike(const Facts& before, const Facts& now);

// "LibTorch was 2.11.0 and is now 2.12.0", for each fact that differs.
std::vector<std::string> changed_facts(const Facts& before, const Facts& now);

}  // namespace ftune
