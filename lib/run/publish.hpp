// A run's results: final/ and best/.
#pragma once

#include <cstdint>
#include <optional>

#include "checkpoint/record.hpp"
#include "report/reporter.hpp"
#include "run/run_folder.hpp"
#include "run/saver.hpp"
#include "run/trainer.hpp"

namespace ftune {

// Exports the live weights, which are those of `step`, as final/. What was there goes only when
// they are whole. All ranks call it, and rank 0 has the `reporter`.
void publish_final(const Trainer& trainer, std::int64_t step, RunFolder& folder,
                   const Reporter* reporter);
// The same for best/, but in the background, as part of the save of `step` that has just begun. The
// folder's inventory is that save's until it ends.
void publish_best(Saver& saver, std::int64_t step, RunFolder& folder, const Reporter* reporter);

// For a run that goes on from `checkpoint`: makes best/ hold `best`, if a kill, a branch or going
// back left it otherwise. Returns whether those weights could still be found.
bool restore_best(const BestStep& best, const Path& checkpoint, RunFolder& folder,
                  const Reporter& reporter);

void name_best(const BestStep& best, const RunFolder& folder);

}  // namespace ftune
