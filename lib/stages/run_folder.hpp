#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "checkpoint/record.hpp"
#include "checkpoint/store.hpp"
#include "parallel/team.hpp"
#include "recipe/recipe.hpp"
#include "report/run_files.hpp"
#include "stages/commands.hpp"
#include "support/files.hpp"
#include "support/process.hpp"

namespace ftune {

// Where a run keeps its things.
class RunFolder : public RunFiles {
 public:
  using RunFiles::RunFiles;

  CheckpointStore checkpoints() const { return CheckpointStore(path() / "checkpoints"); }

  bool holds_run() const;
  bool holds(const Path& path) const;

  // Throws InputError unless this process may write `recipe`'s run here, and keeps others out from
  // then on. Creates nothing in a folder that is new.
  void claim(const Recipe& recipe);

  // Removes what an earlier run left from beyond `step`, and nothing else, and writes the recipe.
  void start(const Recipe& recipe, std::int64_t step);

 private:
  void lock();

  std::optional<FileLock> lock_;
};

// What `--ckpt` names: a run folder, one of its checkpoints, its final/, or any other model.
struct Trained {
  Path model;                      // A run folder's final/, or else its newest whole checkpoint.
  std::optional<Path> checkpoint;  // A whole one with the same weights.
  std::optional<Path> run;         // The run folder that it lies in.

  const Path& require_checkpoint() const;
  // The run's, with overrides. Without any, its data need not be there any more.
  Recipe recipe(Overrides overrides = {}) const;
};
// Only rank 0 goes through the files.
Trained find_trained(const Path& folder, const Team& team = Team());

// What `find` gives on rank 0.
std::optional<Path> path_from_leader(const Team& team,
                                     const std::function<std::optional<Path>()>& find);

}  // namespace ftune
