// What a Planner counts before it searches: the bytes of weights, training state and checkpoints.
#include <algorithm>

#include "checkpoint/writer.hpp"
#include "model/token_work.hpp"
#include "ops/trace.hpp"
#include "optim/optimizer.hpp"
#include "planner/engine_for.hpp"
#include "planner/picture_memory.hpp"
#include "planner/planner.hpp"
#include "tensor/storages.hpp"

namespace ftune {
namespace {

struct State {
  std::int64_t masters = 0;
  std::int64_t others = 0;  // Moments, and any reference policy.
  std::int64_t exported = 0;
};

// The reference policy is a copy of the tuned weights.
State state_of(std::span<const Parameter> parameters, const Setup& setup,
               const OptimizerRecipe& optimizer) {
  State state{.others = Optimizer::state_bytes(parameters, optimizer)};
  for (const Parameter& parameter : parameters) {
    if (!parameter.tuned) continue;
    state.masters += parameter.value.numel() * std::int64_t{sizeof(float)};
    state.exported +=
        parameter.value.numel() *
        (parameter.is_of_adapter() ? parameter.master : parameter.value).element_size();
    if (setup.holds_reference())
      state.others += parameter.value.numel() * parameter.value.element_size();
  }
  return state;
}

// A whole matrix exists only when it is drawn at random, but this is far below any arena.
std::int64_t staging_bytes(const Model& meta_model, bool draws_shards) {
  const Tensor& table = meta_model.embedding.value;
  std::int64_t elements = draws_shards ? table.numel() : 0;
  for (const PackedWeight& packed : meta_model.packed)
    elements = std::max(elements, packed.weight.rows * packed.weight.columns);
  return elements * table.element_size();
}

// A file's pages are let go of as they are read. This is the most that is read at once, in fp32.
std::int64_t host_staging_bytes(const Model& meta_model, const ModelSource& source) {
  return source.random_weights ? 0
                               : meta_model.embedding.value.numel() * std::int64_t{sizeof(float)};
}

}  // namespace

void Planner::count_whole_model() {
  workload_.layer_weights = weights_for_a_token(meta_model_);
  fixed_.host_staging = host_staging_bytes(meta_model_, setup_->source);
  fixed_.partitions.front().staging =
      staging_bytes(meta_model_, fixed_.sharded && setup_->source.random_weights);
  if (!meta_model_.tuning.training) return;

  const Recipe& recipe = setup_->recipe;
  const auto [masters, others, exported] = state_of(meta_model_.parameters, *setup_, optimizer_);
  fixed_.checkpoint = masters + others;
  const StepSchedule& schedule = setup_->schedule;
  const Interval every = recipe.step_scheduler.ckpt_every_steps;
  const std::int64_t interval = every.each_epoch ? schedule.steps_per_epoch() : every.steps;
  const std::int64_t saves = round_up(schedule.total_steps(), interval) / interval;
  // Besides those that are kept, one is being written. A run that validates also has a checkpoint
  // and an export of its best step, and writes those of the next best beside them.
  const std::int64_t kept = recipe.checkpoint.keep_last.value_or(saves);
  fixed_.disk = setup_->data.validation
                    ? (std::min(saves, kept) + 2) * fixed_.checkpoint + 2 * exported
                    : std::min(saves, kept + 1) * fixed_.checkpoint + exported;
}

// `held` is the model as rank 0 has it.
std::vector<Planner::Held> Planner::count_held(const Model& held) {
  std::vector<Held> units(held.units().count());
  Storages storages;
  std::int64_t saved = 0;
  std::int64_t exported = 0;
  for (const Parameter& parameter : held.parameters) {
    Held& unit = units[parameter.unit];
    const bool off_device = parameter.on_host && fixed_.partitions.front().target.gpu();
    const std::int64_t bytes = storages.add(parameter.value);
    (off_device ? fixed_.host_weights : unit.weights) += bytes;
    if (held.tuning.is_in_tower(parameter.name)) fixed_.tower += bytes;
    unit.training_state += storages.add(parameter.master) + storages.add(parameter.remainder) +
                           storages.add(parameter.additions) + storages.add(parameter.gradient);
    const State state = state_of({&parameter, 1}, *setup_, optimizer_);
    unit.training_state += state.others;
    saved += state.masters + state.others;
    exported += state.exported;
  }
  for (const PackedWeight& packed : held.packed) {
    units[packed.unit].weights += packed.weight.bytes();
    if (held.tuning.is_in_tower(packed.name)) fixed_.tower += packed.weight.bytes();
  }
  Traffic own;
  exchange_references_ = std::max(
      exchange_references_, ops::most_reference_bytes([&] { own = held.exchange->traffic(); }));
  Traffic& all = fixed_.traffic;
  all = {all.buffers + own.buffers, all.sent_each_step + own.sent_each_step,
         all.sent_each_micro_batch + own.sent_each_micro_batch,
         all.sent_each_token + own.sent_each_token};
  fixed_.partitions.front().exchange = all.buffers;
  if (!held.tuning.training) return units;
  fixed_.save_buffer = CheckpointWriter::buffer_bytes(saved);
  ample_save_buffer_ =
      saved + (setup_->data.validation ? exported : 0) + CheckpointWriter::buffer_bytes(0);
  return units;
}

void Planner::count_teacher(const ModelSource& teacher) {
  const Model& whole = meta_teacher_.emplace(make_meta_teacher(*setup_, teacher)).model;
  const World world({.ranks = setup_->recipe.distributed.ranks});
  teacher_units_ = count_held(
      fixed_.sharded ? make_meta_teacher(*setup_, teacher, {world, /*sharded=*/true}).model
                     : whole);
  std::int64_t& staging = fixed_.partitions.front().staging;
  staging = std::max(staging, staging_bytes(whole, fixed_.sharded && teacher.random_weights));
  fixed_.host_staging = std::max(fixed_.host_staging, host_staging_bytes(whole, teacher));
  workload_.teacher_weights = weights_for_a_token(whole);
}

// The tower's weights, state and scratch memory are counted with the rest of the model's.
void Planner::count_pictures() {
  fixed_.kept_tokens = kept_token_bytes(*setup_);
  fixed_.decoded_pictures = picture_host_bytes(*setup_) - fixed_.kept_tokens;

  constexpr std::int64_t kMostSampled = 256;
  const Dataset& examples = setup_->data.train;
  const std::int64_t sampled = std::min(examples.size(), kMostSampled);
  for (std::int64_t i = 0; i < sampled; ++i) {
    const Example example = examples[i * examples.size() / sampled];
    picture_weights_ += weights_for_pictures(meta_model_, example.pictures) / sampled;
  }
}

}  // namespace ftune
