// The one loop over a model's blocks, for training, validation and generation. Keeping, computing
// again, offloading, crossing devices and collectives happen here, and nowhere else.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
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

// The stream's gradient for so many `tokens`, with the margin that the blocks need: `some` in these
// `rows`, and zero in the others.
Activations spread_gradient(const Model& model, const Tensor& some, const Tensor& rows,
                            std::int64_t tokens);

// One batch's way through the blocks, and back. What it takes and gives is on the first partition.
// If the model ends on targets, and there is no cache, that has only the batch's `last_rows`.
class LayerLoop {
 public:
  LayerLoop(const Model& model, const Batch& batch, std::int64_t tile_rows, Observer observer = {})
      : model_(&model), given_(&batch), tile_rows_(tile_rows), observer_(std::move(observer)) {}

  // Keeps nothing. With a `cache`, the batch is added to it.
  Stream infer(const Cache* cache = nullptr);

  // Keeps what `backward` needs, as `policy` says. `host` is where offloaded bytes wait.
  Stream forward(const ActivationPolicy& policy, const Tensor& host,
                 BalanceLoss* balance = nullptr);
  // From the gradient of the last stream, which it uses up, to the parameters'. For `level`, see
  // `Pass::gradient_level`.
  void backward(Activations gradient, const Tensor& level, const Tensor& embedded_gradient = {});
  // Between those two, for a model with an MTP module: the embedding's output.
  const Tensor& embedded() const { return embedded_; }

  std::int64_t offloaded_bytes() const { return offloaded_bytes_; }

  void show(const Place& place, const Tensor& result) const {
    if (observer_) observer_(place, result);
  }

 private:
  const Batch& batch() const { return moved_ ? *moved_ : *given_; }
  std::int64_t partition_of(std::int64_t layer) const {
    return model_->parallelism.partition_of(Units::of_layer(layer));
  }
  at::Device go_to(std::int64_t partition);
  void carry(Stream& stream, std::int64_t partition);
  void carry(Activations& gradient, std::int64_t partition);
  SharedTensor& bring(const std::string& name);
  bool is_among(std::int64_t count, std::int64_t layer) const;
  void start_return(std::int64_t layer);

  Stream embed();
  void add_tap(std::int64_t layer, Stream& stream);
  bool takes_last_rows(std::int64_t block) const;
  void narrow_for(std::int64_t block, Stream& stream) const;
  Pass pass_through(std::int64_t block, bool backward);
  Saved run_forward(std::int64_t block, Stream& stream, const Pass& pass);
  void run_backward(std::int64_t block, const Activations& gradient);
  std::span<Stash> stashes_of(std::int64_t layer);
  void recomputed(std::int64_t layer);

  const Model* model_;
  const Batch* given_;
  std::int64_t tile_rows_;
  Observer observer_;

  std::int64_t partition_ = 0;
  std::optional<Batch> moved_;  // To that partition, unless it is the first.
  const Cache* given_cache_ = nullptr;
  std::optional<Cache> cache_;
  SharedTensors shared_;
  Tensor embedded_;
  std::vector<Tensor> taps_;  // What the tower adds to the stream after each of the first layers.

  ActivationPolicy policy_;
  BalanceLoss* balance_ = nullptr;
  Tensor gradient_level_;
  std::vector<Stash> stashes_;  // One for each block.
  std::int64_t offloaded_bytes_ = 0;
};

}  // namespace ftune
