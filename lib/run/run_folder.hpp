#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "checkpoint/record.hpp"
#include "checkpoint/store.hpp"
#include "recipe/recipe.hpp"
#include "report/run_files.hpp"
#include "run/inventory.hpp"
#include "support/files.hpp"
#include "support/process.hpp"

namespace ftune {

// Where a run keeps its things. It deletes or replaces only what ftune wrote.
class RunFolder : public RunFiles {
 public:
  using RunFiles::RunFiles;

  CheckpointStore store() const { return CheckpointStore(checkpoints()); }
  // From `claim` on.
  Inventory& inventory() { return inventory_.value(); }
  const Inventory& inventory() const { return inventory_.value(); }

  bool holds_run() const;
  bool holds_checkpoint(const Path& checkpoint) const;

  // Throws InputError unless this process may write `run` here, and keeps others out from then on.
  // Creates nothing in a folder that is new.
  void claim(const Recipe& run);

  // Throws InputError if the run might replace one of these files or folders.
  void spare(std::span<const Path> inputs) const;

  // Clears what a kill left, makes way for the steps after `step`, and writes the recipe. Earlier
  // results and checkpoints stay until there are new ones.
  void start(const Recipe& run, std::int64_t step);

 private:
  void lock();
  void refuse_users_files(const Recipe& run);

  std::optional<FileLock> lock_;
  std::optional<Inventory> inventory_;
  bool runs_own_recipe_ = false;  // The user wrote recipe.yaml, and it is what is being run.
};

}  // namespace ftune
