#pragma once

#include <cstdint>
#include <functional>
#include <future>

#include "parallel/world.hpp"
#include "support/files.hpp"
#include "weights/folder.hpp"

namespace ftune {

// Saves in the background. State is copied into a bounded buffer on the host, from which another
// thread hashes, writes and syncs it; the folder gets its name only when all of that is done.
// Each rank of a world writes its own files into the one folder.
class CheckpointWriter {
 public:
  // The buffer that state of this size gets.
  static std::int64_t buffer_bytes(std::int64_t state_bytes);

  CheckpointWriter(std::int64_t buffer_bytes, at::Device device, const World& world = World());

  // Returns once the tensors may change again: at once if they fit the buffer, and else when the
  // disk has taken the rest. `then` runs on rank 0's other thread, after a good save.
  void save(const Path& folder, const OutputFolder& all_files, std::function<void()> then = {});

  // Both throw if the last save failed. `wait` waits for it, and `is_idle` doesn't.
  void wait();
  bool is_idle();

 private:
  World world_;
  Tensor buffer_;
  std::future<void> writing_;  // Last, so that it is waited for before the buffer goes.
};

}  // namespace ftune
