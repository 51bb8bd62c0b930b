// The one loop over a model's blocks, for training, validation and generation. Keeping, computing
// again, offloading and trading with other ranks happen here, and nowhere else.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "engine/stash.hpp"
#include "model/model.hpp"
#include "plan/plan.hpp"
#include "tensor/batch.hpp"

namespace ftune {

struct Place {
  std::string_view module;
  std::string_view operation;
  bool backward = false;
};

// Is shown what each operation of the model gives.
using Observer = std::function<void(const Place&, const Tensor& result)>;

// One batch's way through the blocks, and back.
class LayerLoop {
 public:
  LayerLoop(const Model& model, const Batch& batch, std::int64_t tile_rows, Observer observer = {})
      : model_(&model), batch_(&batch), tile_rows_(tile_rows), observer_(std::move(observer)) {}

  // Keeps nothing. With a `cache`, the batch is added to it.
  Stream infer(const Cache* cache = nullptr) const;

  // Keeps what `backward` needs, as `placement` says. `host` is where offloaded bytes wait.
  Stream forward(const Placement& placement, const Tensor& host, const Balance* balance = nullptr);
  // From the gradient of the last stream, which it overwrites, to the parameters'.
  void backward(const Activations& gradient);

  std::int64_t offloaded_bytes() const { return offloaded_bytes_; }

  void show(const Place& place, const Tensor& result) const {
    if (observer_) observer_(place, result);
  }

 private:
  Stream embed() const;
  Pass pass_through(std::int64_t block, bool backward) const;
  std::span<Stash> stashes_of(std::int64_t layer);
  void rerun(std::int64_t layer);

  const Model* model_;
  const Batch* batch_;
  std::int64_t tile_rows_;
  Observer observer_;

  Placement placement_;
  const Balance* balance_ = nullptr;
  std::vector<Stash> stashes_;  // One for each block.
  std::int64_t offloaded_bytes_ = 0;
};

}  // namespace ftune
