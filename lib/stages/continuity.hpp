// What makes a resumed run the same run, and what to say when it isn't.
#pragma once

#include <future>

#include "checkpoint/record.hpp"
#include "stages/setup.hpp"

namespace ftune {

// Hashes of all that the run reads. The base weights are gone through in the background.
std::shared_future<Facts> hash_inputs(const Setup& setup);

// All else that decides the bytes of a step.
Facts environment_facts(const at::TensorOptions& options);

// Logs each override. Throws InputError for one that the saved state can't follow.
void check_overrides(const Recipe& before, const Recipe& after);

// Throws InputError, naming it, if an input has changed.
void check_inputs(const Facts& before, const Facts& now);

// "LibTorch was 2.11.0 and is now 2.12.0", for each fact that differs.
std::vector<std::string> changed_facts(const Facts& before, const Facts& now);

}  // namespace ftune
