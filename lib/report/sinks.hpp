// The sinks that there are. docs/reports.md says what each leaves where.
#pragma once

#include <memory>
#include <vector>

#include "recipe/recipe.hpp"
#include "report/run_files.hpp"
#include "report/sink.hpp"

namespace ftune {

// Rewrites report.html from the run's files, on a thread of its own.
std::unique_ptr<Sink> live_report(const RunFiles& run);

std::unique_ptr<Sink> tensorboard_sink(const RunFiles& run, const Past& past);
// Those that it has written.
std::vector<Path> event_files(const RunFiles& run);

// Through W&B's own client, in a child process.
std::unique_ptr<Sink> wandb_sink(const RunFiles& run, const Past& past, const Recipe& recipe);

}  // namespace ftune
