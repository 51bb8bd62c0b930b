#include "engine/replay.hpp"

#include <algorithm>

#include <ATen/ops/from_blob.h>

#include "ops/trace.hpp"
#include "tensor/arena.hpp"

namespace ftune {
namespace {

// Matrix products work on at least this many rows at a time, so the filler is nearly free.
constexpr std::int64_t kLengthStep = 64;
// In all graphs. The driver takes about 64 KiB of the GPU for each, within the plan's allowance.
constexpr std::int64_t kMostBlocks = 1024;

std::int64_t filled_length(std::int64_t tokens, const Chunking& chunking) {
  if (tokens > kLongestReplayed) return tokens;
  return std::clamp(chunking.most_tokens, tokens, round_up(tokens, kLengthStep));
}

// The same memory, with no claim on it: scratch tensors can't outlive their pass.
Tensor place_of(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options());
}

}  // namespace

// The example goes on with its own tokens, which are no likelier to overflow than the rest.
void fill_up(std::span<Example> examples, const Chunking& chunking) {
  std::int64_t tokens = 0;
  for (const Example& example : examples) tokens += std::ssize(example.ids);
  Example& last = examples.back();
  for (std::int64_t i = 0; i < filled_length(tokens, chunking) - tokens; ++i)
    last.ids.push_back(last.ids[i]);
  last.is_target.resize(last.ids.size());
}

Replay::Replay(Batch batch) : held_(std::move(batch)) {
  for (Tensor* tensor : {&held_.ids, &held_.positions, &held_.row_keys, &held_.rows.device_starts,
                         &held_.last_rows, &held_.last_row_keys})
    *tensor = tensor->new_empty(tensor->sizes());
  if (held_.noise_bounds.defined()) held_.noise_bounds = held_.noise_bounds.clone();
  held_.keys = held_.rows;
  held_.target_rows = held_.target_ids = Tensor();
}

const Batch& Replay::hold(const Batch& batch) const {
  held_.ids.copy_(batch.ids);
  held_.positions.copy_(batch.positions);
  held_.row_keys.copy_(batch.row_keys);
  held_.rows.device_starts.copy_(batch.rows.device_starts);
  held_.last_rows.copy_(batch.last_rows);
  held_.last_row_keys.copy_(batch.last_row_keys);
  if (held_.noise_bounds.defined()) held_.noise_bounds.copy_(batch.noise_bounds);
  return held_;
}

Stream Replay::forward(const std::function<Stream()>& pass) {
  run(forward_, [&] {
    const Stream stream = pass();
    stream_ = {place_of(stream.residual), place_of(stream.branch)};
  });
  return stream_;
}

void Replay::run(std::optional<Captured>& captured, const std::function<void()>& pass) {
  if (!captured) captured = Captured{Graph(held_.ids.device(), pass), scratch_count()};
  captured->graph.run();
  skip_scratch_to(captured->scratch_count);
}

// Offloading and collectives keep state on the host, and an MTP module reads more of the forward
// pass than a replay gives back. The host decides what a vision tower does for each batch.
Replays::Replays(const Model& model, const Plan& plan) : chunking_(plan.chunking) {
  if (model.device().is_cuda() && model.can_be_captured() && model.world().size() == 1 &&
      plan.policy.offloaded == 0 && !model.mtp && !model.tower)
    most_ = kMostBlocks / std::ssize(model.blocks);
}

// An op's reference reads the lengths of segments on the host, where a graph wouldn't see them.
void Replays::run(const Batch& batch, const std::function<void(Replay*)>& pass) {
  const std::int64_t tokens = batch.tokens();
  const Shape shape{tokens, batch.rows.starts.size(), batch.noise_bounds.defined()};
  const auto found = captured_.find(shape);
  if (batch.keys.sources.defined() || tokens > kLongestReplayed ||
      filled_length(tokens, chunking_) > tokens || (found == captured_.end() && size() == most_)) {
    pass(nullptr);
  } else if (found != captured_.end()) {
    pass(&found->second);
  } else if (rehearsed_.contains(shape)) {
    Replay replay(batch);
    pass(&replay);
    captured_.emplace(shape, std::move(replay));
  } else {
    bool fell_back = false;
    const ops::Trace trace(
        [&](const ops::Dispatched& call) { fell_back |= call.path == ops::CodePath::reference; });
    pass(nullptr);
    if (!fell_back) rehearsed_.insert(shape);
  }
}

}  // namespace ftune
