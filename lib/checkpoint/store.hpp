#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <utility>

#include "support/files.hpp"
#include "weights/folder.hpp"

namespace ftune {

// The checkpoints that stay, besides the newest.
struct Retention {
  std::optional<std::int64_t> keep_last;  // Empty means all.
  std::int64_t best_step = 0;
  // The newest checkpoint up to this step stays too: later weights have yet to prove sound.
  std::int64_t sound_step = 0;
};

// The folder that holds a run's checkpoints.
class CheckpointStore {
 public:
  explicit CheckpointStore(Path folder) : folder_(std::move(folder)) {}

  Path path_of(std::int64_t step) const;
  // By step, whether they are whole or not.
  std::map<std::int64_t, Path> list() const;

  // Logs each damaged one that it passes over. Throws InputError if all are damaged.
  std::optional<Path> newest_whole() const;

  // Removes those that `retention` doesn't keep, and those that `rewind_to` moved away. One that
  // the user has added to or edited always stays.
  void prune(const Retention& retention) const;

  // Clears the way for a run that goes on after `step`. Later checkpoints wait in `replaced` for
  // the next pruning, or are renamed if they aren't as they were written. What an interrupted save
  // left is removed.
  void rewind_to(std::int64_t step) const;
  Path replaced() const { return folder_ / "replaced"; }

 private:
  Path folder_;
};

// Throws InputError, naming the file, if the checkpoint is damaged.
void require_whole(const Path& checkpoint);

// The adapter or the model that a checkpoint holds, without the run's state and with no file in
// parts.
OutputFolder model_in(const Path& checkpoint);

// State as a file, and back: this copies a file's tensors into `state`, which exists already, so
// this takes no further memory.
OutputFile state_file(std::string_view name, std::span<const NamedTensor> state);
void restore_state(const Path& file, std::span<const NamedTensor> state);

}  // namespace ftune
