#pragma once

#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "checkpoint/writer.hpp"
#include "parallel/output.hpp"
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

  void grow_buffer() {
    if (writer_) writer_->grow_buffer();
  }
  void save(const Path& folder, const RunRecord& record, const std::string& metrics,
            std::function<void()> then = {}) {
    if (writer_)
      writer_->save(folder, trainer_->checkpoint_files(record, metrics), std::move(then));
  }
  // The live weights, which rank 0 writes whole.
  void add_export(const Path& folder, const std::function<void()>& then) {
    write_whole(trainer_->export_files(), trainer_->engine().world(),
                [&](const OutputFolder& files) { writer_->add_export(folder, files, then); });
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
