#include "engine/engine.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include <ATen/ops/empty.h>

#include "ops/trace.hpp"
#include "tensor/device.hpp"
#include "tensor/transfer.hpp"

namespace ftune {
namespace {

// Memory depends on the counts of tokens, keys, targets and segments alone, so short segments do,
// and are quick.
Batch largest_batch(const Chunking& chunking, at::Device device) {
  constexpr std::int64_t kLongestSegment = 512;
  // With shared prompts each example may have a parent, and none has more keys than there are rows.
  const std::int64_t segments =
      std::max({chunking.most_examples * (chunking.most_keys > 0 ? 2 : 1),
                chunking.most_keys / chunking.most_tokens, std::int64_t{1}});
  const std::int64_t segment =
      std::clamp<std::int64_t>(chunking.most_tokens / segments, 1, kLongestSegment);
  std::vector<Example> examples;
  for (std::int64_t left = chunking.most_tokens; left > 0; left -= segment) {
    const std::int64_t length = std::min(left, segment);
    examples.push_back({std::vector<std::int32_t>(length), std::vector<std::uint8_t>(length)});
  }
  Batch batch = pack(examples, device);
  batch.target_rows = batch.target_ids = batch.last_rows = batch.ids;
  batch.last_row_keys = batch.row_keys;
  batch.pictures.is_trial = true;
  if (chunking.most_keys > 0) {
    std::vector<std::int32_t> starts = batch.rows.starts;
    for (std::int32_t& start : starts)
      start = static_cast<std::int32_t>(start * chunking.most_keys / chunking.most_tokens);
    std::vector<std::int64_t> sources(chunking.most_keys);
    for (std::int64_t i = 0; i < chunking.most_keys; ++i) sources[i] = i % chunking.most_tokens;
    batch.keys = Segments(std::move(starts), device);
    batch.keys.sources = upload(sources, device);
  }
  return batch;
}

Batch smallest_batch(at::Device device) {
  const Example example{{0, 0}, {0, 1}};
  return pack({&example, 1}, device);
}

Layout unshared_scoring(const Model& meta_model, Chunking chunking) {
  chunking.most_keys = 0;
  return lay_out(measure_scoring(meta_model, chunking).scratch);
}

Model laid_like(const Model& model, const Model& meta_model) {
  return meta_model.split_like(model.partitions()).placed_like(model.parallelism.placement);
}

Tensor no_gradients(const Tensor& log_probabilities, std::int64_t /*first*/) {
  return log_probabilities.new_zeros(log_probabilities.sizes());
}

MemoryUse demand_of(const std::function<void()>& pass) {
  MemoryUse demand;
  demand.reference_bytes =
      ops::most_reference_bytes([&] { demand.scratch = record_scratch(pass); });
  return demand;
}

}  // namespace

MemoryUse measure_training(const Model& meta_model, const Plan& plan,
                           const std::optional<passes::Teacher>& meta_teacher) {
  constexpr std::int64_t kAnyAmount = std::int64_t{1} << 50;
  const Batch batch = largest_batch(plan.chunking, at::kMeta);
  const passes::Training training{plan, host_buffer(kAnyAmount, at::kMeta), no_gradients};
  std::int64_t offloaded = 0;
  MemoryUse demand = demand_of([&] {
    offloaded = passes::accumulate(meta_model, batch, training, meta_teacher).offloaded_bytes;
  });
  demand.host_bytes = offloaded;
  return demand;
}

MemoryUse measure_scoring(const Model& meta_model, const Chunking& chunking,
                          const std::optional<passes::Teacher>& meta_teacher) {
  const Batch batch = largest_batch(chunking, at::kMeta);
  return demand_of([&] { passes::score(meta_model, batch, chunking, meta_teacher); });
}

Engine::Engine(const Model& model, const Model& meta_model, const Plan& plan,
               std::optional<passes::Teacher> teacher,
               const std::optional<passes::Teacher>& meta_teacher)
    : Engine(model, laid_like(model, meta_model), plan,
             meta_model.tuning.training
                 ? measure_training(laid_like(model, meta_model), plan, meta_teacher)
                 : MemoryUse(),
             std::move(teacher), meta_teacher) {}

Engine::Engine(const Model& model, const Model& meta_model, const Plan& plan, MemoryUse training,
               std::optional<passes::Teacher> teacher,
               const std::optional<passes::Teacher>& meta_teacher)
    : model_(&model),
      teacher_(std::move(teacher)),
      plan_(plan),
      training_(lay_out(std::move(training.scratch))),
      scoring_(lay_out(measure_scoring(meta_model, plan.chunking, meta_teacher).scratch)),
      probing_(plan.chunking.most_keys > 0 || teacher_ ? unshared_scoring(meta_model, plan.chunking)
                                                       : scoring_),
      arena_(allocate()),
      host_(host_buffer(training.host_bytes, model.device())),
      replays_(model, plan) {}

std::vector<Tensor> Engine::allocate() const {
  std::vector<Tensor> memory;
  for (std::int64_t partition = 0; partition < std::ssize(model_->partitions()); ++partition) {
    const std::int64_t bytes =
        std::max({training_.size(partition), scoring_.size(partition), probing_.size(partition),
                  plan_.rollout_shares.empty() ? 0 : plan_.rollout_shares[partition]});
    memory.push_back(
        at::empty({bytes}, at::dtype(at::kByte).device(model_->partitions()[partition].device)));
  }
  return memory;
}

std::vector<Tensor> Engine::memory() const {
  std::vector<Tensor> memory = arena_.memory();
  for (std::size_t partition = 0; partition < memory.size(); ++partition)
    memory[partition] = memory[partition].narrow(0, 0, plan_.rollout_shares.at(partition));
  return memory;
}

Tensor Engine::score(const Batch& batch) const {
  Tensor result;
  arena_.run(scoring_, [&] { result = passes::score(*model_, batch, chunking(), teacher_); });
  return result;
}

Tensor Engine::logits(const Batch& batch) const {
  Tensor result;
  arena_.run(probing_, [&] { result = passes::logits(*model_, batch, chunking()); });
  return result;
}

Tensor Engine::accumulate(const Batch& batch, const ops::TokenGradients& gradients,
                          const Observer& observer, BalanceLoss* balance,
                          const Tensor& mtp_sum) const {
  return train_on(batch, {.plan = plan_,
                          .host = host_,
                          .gradients = gradients,
                          .observer = observer,
                          .balance = balance,
                          .mtp_sum = mtp_sum});
}

Tensor Engine::accumulate_jointly(const Batch& batch,
                                  const passes::JointGradients& gradients) const {
  return train_on(batch, {.plan = plan_, .host = host_, .joint = gradients});
}

Tensor Engine::train_on(const Batch& batch, passes::Training training) const {
  if (loss_scale_) training.loss_scale = loss_scale_();
  Tensor result;
  const auto pass = [&](Replay* replay) {
    training.replay = replay;
    arena_.run(training_, [&] {
      result = passes::accumulate(*model_, batch, training, teacher_).log_probabilities;
    });
  };
  if (training.observer || training.balance != nullptr) {
    pass(nullptr);
  } else {
    replays_.run(batch, pass);
  }
  return result;
}

void Engine::together(const std::function<void()>& passes) const {
  world().together(passes, [&] { model_->exchange->settle(); });
}

// A rank that has run out of work can serve the all-gathers of one sharded model, but not those of
// two in turn. So with a sharded teacher it goes on with batches that count for nothing.
std::int64_t Engine::passes_for(std::int64_t count) const {
  return teacher_ && teacher_->model.parallelism.sharded ? world().largest(count) : count;
}

void Engine::score_step(std::int64_t count,
                        const std::function<void(std::int64_t)>& score_one) const {
  const std::int64_t all = passes_for(count);
  together([&] {
    for (std::int64_t i = 0; i < count; ++i) score_one(i);
    for (std::int64_t i = count; i < all; ++i) score(smallest_batch(model_->device()));
  });
}

void Engine::accumulate_step(std::int64_t count,
                             const std::function<void(std::int64_t)>& accumulate_one) const {
  Exchange& exchange = *model_->exchange;
  const std::int64_t all = passes_for(count);
  const auto passes = [&] {
    for (std::int64_t i = 0; i < all; ++i) {
      if (i + 1 == all) exchange.expect_last();
      if (i < count) {
        accumulate_one(i);
      } else {
        accumulate(smallest_batch(model_->device()), no_gradients);
      }
    }
  };
  world().together(passes, [&] {
    exchange.expect_last();
    exchange.settle();
  });
}

void Engine::try_worst_case() const {
  together([&] { accumulate(largest_batch(chunking(), model_->device()), no_gradients); });
  zero_gradients();
}

void Engine::zero_gradients() const {
  for (const Parameter& parameter : model_->parameters) {
    if (parameter.gradient.defined()) parameter.gradient.zero_();
    if (parameter.additions.defined()) parameter.additions.zero_();
  }
}

}  // namespace ftune
