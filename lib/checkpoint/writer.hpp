#pragma once

#include <cstdint>
#include <functional>
#include <future>

#include "checkpoint/save_buffer.hpp"
#include "parallel/world.hpp"
#include "support/files.hpp"
#include "weights/folder.hpp"

namespace ftune {

// Saves in the background. State is copied into a bounded buffer on the host, from which each file
// is hashed by one thread and written by another; the folder gets its name only when all of it is
// synced. Each rank of a world writes its own files into the one folder.
class CheckpointWriter {
 public:
  // The least buffer that a plan sets aside for state of this size.
  static std::int64_t buffer_bytes(std::int64_t state_bytes);

  CheckpointWriter(std::int64_t buffer_bytes, at::Device device, const World& world = World());

  // Until this is called, only a little of the buffer exists, which suits a save that is waited
  // for.
  void grow_buffer() { buffer_.grow(); }

  // Returns once the tensors may change again: at once if they fit the buffer, and else when the
  // disk has taken the rest. `then` runs on rank 0's other thread, after a good save.
  void save(const Path& folder, const OutputFolder& all_files, std::function<void()> then = {});

  // Makes a folder without a manifest part of the last save, for this rank alone. It is copied in
  // the same way, and written once the checkpoint is whole.
  void add_export(const Path& folder, const OutputFolder& files, std::function<void()> then);

  // Both throw if the last save failed. `wait` waits for it, and `is_idle` doesn't.
  void wait();
  bool is_idle();

 private:
  World world_;
  SaveBuffer buffer_;
  std::future<void> writing_;  // Last, so that it is waited for before the buffer goes.
};

}  // namespace ftune
