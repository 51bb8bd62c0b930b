#pragma once

#include <optional>

#include "parallel/job.hpp"
#include "run/options.hpp"
#include "run/run_folder.hpp"

namespace ftune {

// One run, from its start or from a checkpoint, in a folder that rank 0 has claimed.
Ending run(Job& job, const Recipe& recipe, RunFolder& folder, const std::optional<Path>& checkpoint,
           const RunOptions& how);

}  // namespace ftune
