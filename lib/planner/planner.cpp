#include "planner/planner.hpp"

#include <algorithm>
#include <numeric>
#include <set>

#include "checkpoint/writer.hpp"
#include "engine/engine.hpp"
#include "ops/trace.hpp"
#include "optim/optimizer.hpp"
#include "plan/balance.hpp"
#include "planner/engine_for.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

// What a GPU has outside the arena: small tensors, and the graphs of small batches.
constexpr std::int64_t kLooseTensors = 128 * kMebibyte;
constexpr std::int64_t kRollouts = 256 * kMebibyte;  // Their kernels and captured graphs.
// The program, its libraries and the data; on the CPU, also the references' temporaries.
constexpr std::int64_t kHostRuntime = 1536 * kMebibyte;

// Counts each storage once, however many views there are of it.
class Storages {
 public:
  std::int64_t add(const Tensor& tensor) {
    if (!tensor.defined() || !seen_.insert(tensor.storage().unsafeGetStorageImpl()).second)
      return 0;
    return round_up(static_cast<std::int64_t>(tensor.storage().nbytes()), 512);
  }

 private:
  std::set<const void*> seen_;
};

struct State {
  std::int64_t masters = 0;
  std::int64_t others = 0;  // Moments, and any reference policy.
};

// The reference policy is a copy of the tuned weights.
State state_of(std::span<const Parameter> parameters, const Setup& setup) {
  State state{.others = Optimizer::state_bytes(parameters, setup.recipe.optimizer)};
  for (const Parameter& parameter : parameters) {
    if (!parameter.tuned) continue;
    state.masters += parameter.value.numel() * std::int64_t{sizeof(float)};
    if (setup.holds_reference())
      state.others += parameter.value.numel() * parameter.value.element_size();
  }
  return state;
}

// The stream goes to each other partition that has layers, and back to the first. So does its
// gradient.
std::int64_t bytes_between_partitions(const Model& meta_model, std::int64_t tokens) {
  const std::int64_t stops =
      std::ranges::count_if(std::span(meta_model.partitions()).subspan(1),
                            [](const Partition& partition) { return partition.layers > 0; });
  const std::int64_t width = meta_model.description.width;
  const auto each = static_cast<std::int64_t>(c10::elementSize(meta_model.stream_type));
  const std::int64_t there = width * each;
  const std::int64_t back = (width + meta_model.gradient_margin()) * each;
  return (stops > 0 ? stops + 1 : 0) * tokens * (there + back);
}

// A whole matrix exists only when it is drawn at random, but this is far below any arena.
std::int64_t staging_bytes(const Model& meta_model, bool draws_shards) {
  const Tensor& table = meta_model.embedding.value;
  std::int64_t elements = draws_shards ? table.numel() : 0;
  for (const PackedWeight& packed : meta_model.packed)
    elements = std::max(elements, packed.weight.rows * packed.weight.columns);
  return elements * table.element_size();
}

// Adds to each room the bytes of its `counts` neighbouring layers, `times` over.
void add_layers(std::vector<std::int64_t>& rooms, std::span<const std::int64_t> bytes,
                const std::vector<std::int64_t>& counts, std::int64_t times) {
  for (std::size_t i = 0; i < rooms.size(); ++i) {
    rooms[i] += times * std::reduce(bytes.begin(), bytes.begin() + counts[i]);
    bytes = bytes.subspan(counts[i]);
  }
}

MemoryUse measure(const Model& meta_model, const Plan& plan,
                  const std::optional<passes::Teacher>& teacher) {
  return meta_model.tuning.training ? measure_training(meta_model, plan, teacher)
                                    : measure_scoring(meta_model, plan.chunking, teacher);
}

// For task metrics, which take a small part of a run's time, and so get a small part of its memory.
RolloutShape shape_of_replies(const Setup& setup) {
  constexpr std::int64_t kMostSequences = 64;
  const Dataset& questions = setup.data.questions.value();
  const std::int64_t ranks = setup.recipe.distributed.ranks;
  return {.most_sequences = std::min(round_up(questions.size(), ranks) / ranks, kMostSequences),
          .longest_prompt = questions.longest(),
          .longest_completion = setup.max_new_tokens()};
}

}  // namespace

std::int64_t nccl_bytes(const Recipe& recipe) {
  constexpr std::int64_t kEachChannel = 768 * kMebibyte;
  const std::int64_t ranks = recipe.distributed.ranks;
  if (expert_ranks(recipe) == 1) return ranks > 1 ? kEachChannel : 0;
  return (ranks > expert_ranks(recipe) ? 3 : 2) * kEachChannel;
}

RolloutShape rollout_shape(const Setup& setup) {
  if (!setup.objective.rollouts) return shape_of_replies(setup);
  // More at once are no faster.
  constexpr std::int64_t kMostSequences = 256;
  const RolloutNeeds& needs = setup.objective.rollouts.value();
  const std::int64_t ranks = setup.recipe.distributed.ranks;
  const std::int64_t own = round_up(setup.recipe.step_scheduler.global_batch_size, ranks) / ranks;
  // An environment may give each episode a prompt of its own.
  return {.most_sequences = std::min(own, kMostSequences),
          .longest_prompt = setup.longest_example(),
          .longest_completion = needs.max_completion_length,
          .group = setup.objective.environment ? 1 : needs.group_size,
          .has_partner = setup.agent != nullptr};
}

Planner::Planner(const Setup& setup, const ModelSource& source, const Model& meta_model,
                 const std::optional<ModelSource>& teacher, const Arrangement& arrangement)
    : setup_(&setup),
      meta_model_(meta_model),
      fixed_{.sharded = arrangement.sharded, .expert_ranks = meta_model.parallelism.expert_ranks},
      longest_row_(setup.longest_row()) {
  for (const Target& target : arrangement.targets) {
    const std::int64_t wanted = setup.recipe.memory.budget.value_or(target.memory);
    fixed_.partitions.push_back({.target = target, .budget = std::min(wanted, target.memory)});
  }
  const std::int64_t ranks = setup.recipe.distributed.ranks;
  count_whole_model();
  if (ranks == 1) {
    units_ = count_held(meta_model);
  } else {
    units_ = count_held(
        make_meta_model(source, meta_model.embedding.value.scalar_type(),
                        meta_model.tuning.training ? Purpose::training : Purpose::inference,
                        {World({.ranks = ranks}), arrangement.sharded, {}, fixed_.expert_ranks}));
  }
  if (teacher) count_teacher(*teacher);
  const bool on_gpus = std::ranges::all_of(arrangement.targets, &Target::gpu);
  const std::int64_t host = arrangement.targets.front().host - kHostRuntime - fixed_.save_buffer;
  if (host_tables_ > std::max<std::int64_t>(host, 0)) {
    throw InputError(
        "this model's per-layer embeddings take {} of the host's memory, but each rank has only {} "
        "for them. Use a larger host, or a smaller model",
        human_bytes(host_tables_), human_bytes(std::max<std::int64_t>(host, 0)));
  }
  host_room_ = on_gpus ? host - host_tables_ : 0;

  const StepSchedulerRecipe& steps = setup.recipe.step_scheduler;
  workload_.layers = meta_model.layers();
  workload_.quantized = !meta_model.packed.empty();
  workload_.on_gpu = on_gpus;
  workload_.group = setup.objective.examples_per_row;
  // A rank that is dealt short examples can have more than its even share.
  const std::int64_t batch = setup.schedule.largest_batch();
  workload_.most_examples =
      setup.objective.examples_per_row *
      steps.local_batch_size.value_or(std::min(batch, 2 * round_up(batch, ranks) / ranks));
  const auto& rollouts = setup.objective.rollouts;
  limit_length(rollouts ? rollouts->max_completion_length : setup.longest_example());
}

void Planner::count_whole_model() {
  const Tensor& table = meta_model_.embedding.value;
  for (const Parameter& parameter : meta_model_.parameters) {
    if (parameter.role != Parameter::Role::embedding)
      workload_.layer_weights += parameter.value.numel();
  }
  if (!meta_model_.description.tied) workload_.layer_weights -= table.numel();
  for (const PackedWeight& packed : meta_model_.packed)
    workload_.layer_weights += packed.weight.rows * packed.weight.columns;
  fixed_.partitions.front().staging =
      staging_bytes(meta_model_, fixed_.sharded && setup_->source.random_weights);
  if (!meta_model_.tuning.training) return;

  const Recipe& recipe = setup_->recipe;
  const auto [masters, others] = state_of(meta_model_.parameters, *setup_);
  fixed_.checkpoint = masters + others;
  const StepSchedule& schedule = setup_->schedule;
  const Interval every = recipe.step_scheduler.ckpt_every_steps;
  const std::int64_t interval = every.each_epoch ? schedule.steps_per_epoch() : every.steps;
  const std::int64_t saves = round_up(schedule.total_steps(), interval) / interval;
  // Besides those that are kept, one is being written. A run that validates also has a checkpoint
  // and an export of its best step, and writes those of the next best beside them.
  const std::int64_t kept = recipe.checkpoint.keep_last.value_or(saves);
  fixed_.disk = setup_->data.validation
                    ? (std::min(saves, kept) + 2) * fixed_.checkpoint + 2 * masters
                    : std::min(saves, kept + 1) * fixed_.checkpoint + masters;
}

// `held` is the model as rank 0 has it.
std::vector<Planner::Held> Planner::count_held(const Model& held) {
  std::vector<Held> units(held.units().count());
  Storages storages;
  std::int64_t saved = 0;
  for (const Parameter& parameter : held.parameters) {
    Held& unit = units[parameter.unit];
    const bool off_device = parameter.on_host && fixed_.partitions.front().target.gpu();
    (off_device ? host_tables_ : unit.weights) += storages.add(parameter.value);
    unit.training_state += storages.add(parameter.master) + storages.add(parameter.remainder) +
                           storages.add(parameter.additions) + storages.add(parameter.gradient);
    const auto [masters, others] = state_of({&parameter, 1}, *setup_);
    unit.training_state += others;
    saved += masters + others;
  }
  for (const PackedWeight& packed : held.packed)
    units[packed.unit].weights += packed.weight.bytes();
  Traffic own;
  exchange_references_ = std::max(
      exchange_references_, ops::most_reference_bytes([&] { own = held.exchange->traffic(); }));
  Traffic& all = fixed_.traffic;
  all = {all.buffers + own.buffers, all.sent_each_step + own.sent_each_step,
         all.sent_each_micro_batch + own.sent_each_micro_batch,
         all.sent_each_token + own.sent_each_token};
  fixed_.partitions.front().exchange = all.buffers;
  if (held.tuning.training) fixed_.save_buffer = CheckpointWriter::buffer_bytes(saved);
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
}

void Planner::count_runtime() {
  for (PartitionPlan& partition : fixed_.partitions) {
    if (!partition.target.gpu()) {
      partition.runtime = kHostRuntime + fixed_.save_buffer;
      continue;
    }
    partition.runtime = kContext + kLooseTensors + nccl_bytes(setup_->recipe);
    if (setup_->objective.rollouts) partition.runtime += kRollouts;
    if (setup_->data.questions) partition.runtime += kRollouts;
  }
}

void Planner::limit_length(std::int64_t tokens) {
  length_limit_ = workload_.longest_example = tokens;
  if (setup_->objective.rollouts) {
    const RolloutShape shape = rollout_shape(*setup_);
    workload_.shared_tokens = shape.longest_prompt;
    workload_.group = setup_->objective.rollouts->group_size;
    workload_.longest_example += shape.longest_prompt;
    workload_.most_tokens = longest() * workload_.most_examples;
  } else {
    const std::int64_t each = setup_->objective.examples_per_row;
    workload_.longest_example =
        tokens < setup_->longest_example() ? std::min(longest_row_, each * tokens) : longest_row_;
    const std::int64_t all = setup_->data.train.token_count();
    const std::int64_t in_step = setup_->recipe.step_scheduler.global_batch_tokens.value_or(all);
    workload_.most_tokens =
        std::max(longest(), std::min({longest() * workload_.most_examples / each, all, in_step}));
  }
  count_runtime();
  split_by_memory();
}

// Gives each partition this many layers.
void Planner::split(const std::vector<std::int64_t>& layers,
                    const std::vector<std::int64_t>& teacher_layers) {
  for (std::size_t i = 0; i < layers.size(); ++i) {
    PartitionPlan& partition = fixed_.partitions[i];
    partition.layers = layers[i];
    partition.teacher_layers = teacher_layers[i];
    partition.weights = partition.teacher = partition.training_state = 0;
  }
  meta_model_ = meta_model_.split_like(fixed_.parallelism(World()).partitions);
  for (std::int64_t unit = 0; unit < std::ssize(units_); ++unit) {
    PartitionPlan& partition = fixed_.partitions[meta_model_.parallelism.partition_of(unit)];
    partition.weights += units_[unit].weights;
    partition.training_state += units_[unit].training_state;
  }
  if (meta_teacher_) {
    Model& teacher = meta_teacher_->model;
    teacher = teacher.split_like(fixed_.teacher_parallelism(World()).partitions);
    for (std::int64_t unit = 0; unit < std::ssize(teacher_units_); ++unit)
      fixed_.partitions[teacher.parallelism.partition_of(unit)].teacher +=
          teacher_units_[unit].bytes();
  }
  std::int64_t other_references = exchange_references_;
  if (setup_->generates()) {
    RolloutShape shape = rollout_shape(*setup_);
    if (setup_->objective.rollouts) {
      shape.longest_completion = length_limit_;
    } else {
      shape.longest_prompt = std::min(shape.longest_prompt, length_limit_);
    }
    rollouts_.emplace(meta_model_, shape);
    other_references = std::max(
        {other_references, rollouts_->prefill_reference_bytes, rollouts_->step_reference_bytes});
  }
  const bool has_gpu = std::ranges::any_of(fixed_.partitions, &Target::gpu, &PartitionPlan::target);
  workload_.measure = [=, meta_model = meta_model_, teacher = meta_teacher_](const Plan& plan) {
    MemoryUse demand = measure(meta_model, plan, teacher);
    demand.reference_bytes = has_gpu ? std::max(demand.reference_bytes, other_references) : 0;
    return demand;
  };
}

// An even split shows what each partition needs besides its layers, and they are dealt by what is
// left: first any teacher's, which are the larger.
void Planner::split_by_memory() {
  const auto by_layer = [](const std::vector<Held>& units, std::int64_t layers) {
    std::vector<std::int64_t> bytes(layers);
    for (std::int64_t layer = 0; layer < layers; ++layer)
      bytes[layer] = units[Units::of_layer(layer)].bytes();
    return bytes;
  };
  const auto bytes = by_layer(units_, meta_model_.layers());
  const auto teacher_bytes =
      by_layer(teacher_units_, meta_teacher_ ? meta_teacher_->model.layers() : 0);
  std::vector<std::int64_t> rooms(fixed_.partitions.size(), 1);
  const std::vector<std::int64_t> layers = partition_layers(bytes, rooms);
  std::vector<std::int64_t> teacher_layers = partition_layers(teacher_bytes, rooms);
  split(layers, teacher_layers);
  if (!fixed_.is_split()) return;

  std::ranges::transform(leanest().partitions, rooms.begin(), &PartitionPlan::spare);
  add_layers(rooms, bytes, layers, 1);
  add_layers(rooms, teacher_bytes, teacher_layers, 1);
  teacher_layers = partition_layers(teacher_bytes, rooms);
  add_layers(rooms, teacher_bytes, teacher_layers, -1);
  split(partition_layers(bytes, rooms), teacher_layers);
}

bool Planner::allows(const Chunking& chunking) const {
  return chunking.most_tokens >= longest() && chunking.most_examples == workload_.most_examples &&
         (workload_.group == 1 || chunking.most_keys > 0) &&
         (!rollouts_ || chunking.rollout_bytes >= rollouts_->bytes(rollouts_->least_pages));
}

std::optional<MemoryPlan> Planner::fastest(const std::optional<Chunking>& chunking,
                                           std::vector<std::int64_t> memory) const {
  for (std::size_t i = memory.size(); i < fixed_.partitions.size(); ++i)
    memory.push_back(fixed_.partitions[i].budget);
  Room room{.host = host_room_};
  std::vector<std::int64_t> for_rollouts;
  for (std::size_t i = 0; i < memory.size(); ++i) {
    room.arenas.push_back(memory[i] - fixed_.partitions[i].resident());
    if (room.arenas[i] < fixed_.partitions[i].staging) return std::nullopt;
    // Rollouts can't shrink later, when the driver turns out to hold some of the card.
    for_rollouts.push_back(room.arenas[i] - memory[i] / 32);
  }
  std::int64_t pages = 0;
  if (rollouts_) {
    const std::int64_t references = workload_.measure(leanest_plan(workload_, 0)).reference_bytes;
    for (std::int64_t& bytes : for_rollouts) bytes -= references;
    pages = chunking ? rollouts_->pages_in_all(chunking->rollout_bytes)
                     : rollouts_->pages_within(for_rollouts);
    room.rollouts = rollouts_->shares(pages);
  }
  const auto plan =
      chunking ? fastest_policy(workload_, room, *chunking) : fastest_plan(workload_, room);
  return plan ? std::optional(completed(*plan, pages)) : std::nullopt;
}

MemoryPlan Planner::leanest() const {
  return completed(leanest_plan(workload_, host_room_), rollouts_ ? rollouts_->least_pages : 0);
}

MemoryPlan Planner::completed(Plan plan, std::int64_t pages) const {
  plan.rollout_shares =
      rollouts_ ? rollouts_->shares(pages) : std::vector<std::int64_t>(fixed_.partitions.size());
  if (rollouts_ && plan.chunking.rollout_bytes == 0)
    plan.chunking.rollout_bytes = rollouts_->bytes(pages);
  const MemoryUse demand = workload_.measure(plan);
  const Layout training = lay_out(demand.scratch);
  const Layout validating =
      lay_out(measure_scoring(meta_model_, plan.chunking, meta_teacher_).scratch);

  MemoryPlan whole = fixed_;
  whole.plan = plan;
  whole.offloaded = demand.host_bytes;
  whole.traffic.sent_each_micro_batch +=
      bytes_between_partitions(meta_model_, plan.chunking.most_tokens) +
      whole.traffic.sent_each_token * plan.chunking.most_tokens;
  for (std::int64_t i = 0; i < std::ssize(whole.partitions); ++i) {
    PartitionPlan& partition = whole.partitions[i];
    partition.references = demand.reference_bytes;
    partition.peak_live_bytes = peak_live_bytes(demand.scratch, i);
    partition.while_validating = validating.size(i);
    partition.rollouts = plan.rollout_shares[i];
    partition.arena = std::max({training.size(i), partition.while_validating, partition.rollouts});
  }
  return whole;
}

}  // namespace ftune
