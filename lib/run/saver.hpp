#pragma once

#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "checkpoint/writer.hpp"
#include "planner/memory_plan.hpp"
#include "run/trainer.hpp"

namespace ftune {

// Writes a trainer's checkpoints: each rank its shard, or else rank 0 the whole. All ranks make the
// same calls, which are those of CheckpointWriter.
class Saver {
 public:
  Saver(const Trainer& trainer, const MemoryPlan& memory) : trainer_(&trainer) {
    const Model& model = trainer.engine().model();
    if (memory.sharded || model.world().leads())
      writer_.emplace(memory.save_buffer, model.device(), memory.sharded ? model.world() : World());
  }

  void save(const Path& folder, const RunRecord& record, const std::string& metrics,
            std::function<void()> then = {}) {
    if (writer_)
      writer_->save(folder, trainer_->checkpoint_files(record, metrics), std::move(then));
  }
  void wait() {
    if (writer_) writer_->wait();
  }
  bool is_idle() { return !writer_ || writer_->is_idle(); }

 private:
  const Trainer* trainer_;
  std::optional<CheckpointWriter> writer_;
};

}  // namespace ftune
