#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <utility>

#include "support/files.hpp"
#include "weights/folder.hpp"

namespace ftune {

// The folder that holds a run's checkpoints.
class CheckpointStore {
 public:
  explicit CheckpointStore(Path folder) : folder_(std::move(folder)) {}

  Path path_of(std::int64_t step) const;
  // By step, whether they are whole or not.
  std::map<std::int64_t, Path> list() const;

  // Logs each damaged one that it passes over. Throws InputError if all are damaged.
  std::optional<Path> newest_whole() const;

  // Keeps the newest `count`, and the one with the lowest validation loss.
  void prune(std::int64_t count) const;

  // Clears the way for a run that goes on after `step`. Later checkpoints are removed if whole, and
  // renamed if damaged; what an interrupted save left is removed.
  void rewind_to(std::int64_t step) const;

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
