#include "planner/planner.hpp"

#include <algorithm>
#include <numeric>

#include "engine/engine.hpp"
#include "model/token_work.hpp"
#include "optim/optimizer.hpp"
#include "plan/balance.hpp"
#include "plan/cost.hpp"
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

// What a run on a GPU takes of the host, with nothing placed or offloaded there.
std::int64_t least_of_host(const MemoryPlan& fixed) {
  return fixed.host_runtime + fixed.host_weights + fixed.for_pictures() +
         std::max(fixed.save_buffer, fixed.host_staging);
}

void require_host(const MemoryPlan& fixed, std::int64_t host, const Recipe& recipe) {
  constexpr std::int64_t kGibibyte = 1024 * kMebibyte;
  const std::int64_t need = least_of_host(fixed);
  const std::optional<std::int64_t> budget = recipe.memory.host_budget;
  // Unasked, only what is pinned is worth a refusal: the system can drop a file's pages.
  if (fixed.host_runtime == 0 || need <= host || (!budget && fixed.host_weights == 0)) return;
  const std::int64_t whole = fixed.partitions.front().target.host;
  std::string_view limit = "memory.host_budget is";
  if (budget != host) limit = budget ? "it has" : "its default share, seven eighths, is";
  throw InputError(
      "each rank needs at least {} of the host's memory{}, but {} {}. Set at least "
      "memory.host_budget: {}GiB{}",
      human_bytes(need),
      fixed.host_weights > 0
          ? fmt::format(", of which {} for per-layer embeddings", human_bytes(fixed.host_weights))
          : "",
      limit, human_bytes(host), round_up(need, kGibibyte) / kGibibyte,
      need <= whole ? "" : " on a larger host");
}

// What is placed on the host is there while loading too, unlike what is offloaded.
Workload within_host(Workload workload, const MemoryPlan& fixed, std::int64_t host) {
  if (!workload.ladder) return workload;
  workload.ladder = [all = workload.ladder, room = host - least_of_host(fixed)] {
    std::vector<Relief> ladder = all();
    std::erase_if(ladder, [&](const Relief& relief) { return relief.host > room; });
    return ladder;
  };
  return workload;
}

// Adds to each room the bytes of its `counts` neighbouring layers, `times` over.
void add_layers(std::vector<std::int64_t>& rooms, std::span<const std::int64_t> bytes,
                const std::vector<std::int64_t>& counts, std::int64_t times) {
  for (std::size_t i = 0; i < rooms.size(); ++i) {
    rooms[i] += times * std::reduce(bytes.begin(), bytes.begin() + counts[i]);
    bytes = bytes.subspan(counts[i]);
  }
}

// Of a placement, only the head's place shows in a pass's scratch memory.
MemoryUse measure(const Model& meta_model, const Plan& plan,
                  const std::optional<passes::Teacher>& teacher, bool training) {
  const auto record = [&](const Model& model, const std::optional<passes::Teacher>& its_teacher) {
    return training ? measure_training(model, plan, its_teacher)
                    : measure_scoring(model, plan.chunking, its_teacher);
  };
  const Placement head{.head = true};
  if (!plan.placement.head) return record(meta_model, teacher);
  std::optional<passes::Teacher> placed = teacher;
  if (placed) placed->model = placed->model.placed_like(head);
  return record(meta_model.placed_like(head), placed);
}

Purpose purpose_of(const Model& model) {
  return model.tuning.training ? Purpose::training : Purpose::inference;
}

std::shared_future<FrozenWeights> frozen_weights(const ModelSource& source, const Model& resident) {
  return std::async(std::launch::deferred, [=] {
    return FrozenWeights(resident,
                         make_meta_model(source, resident.embedding.value.scalar_type(),
                                         purpose_of(resident), {.placement = resident.movable()}));
  });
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

// For each training step: those of its rollouts, and its share of the task metrics'.
std::int64_t decoding_steps(const Setup& setup) {
  const auto& rollouts = setup.objective.rollouts;
  const std::int64_t own = rollouts ? rollouts->max_completion_length : 0;
  if (!setup.data.questions) return own;
  const auto pieces = [](std::int64_t whole, std::int64_t size) {
    return size > 0 ? round_up(whole, size) / size : 1;
  };
  const Recipe& recipe = setup.recipe;
  const std::int64_t steps = setup.schedule.total_steps();
  const Interval every = recipe.step_scheduler.val_every_steps;
  const std::int64_t validations =
      pieces(steps, every.each_epoch ? setup.schedule.steps_per_epoch() : every.steps) +
      (recipe.evaluation.on_start ? 1 : 0);
  const std::int64_t batches = pieces(
      setup.data.questions->size(), rollout_shape(setup).most_sequences * recipe.distributed.ranks);
  return own + pieces(validations * batches * setup.max_new_tokens(), steps);
}

}  // namespace

std::int64_t nccl_bytes(const Recipe& recipe) {
  constexpr std::int64_t kEachChannel = 768 * kMebibyte;
  const std::int64_t ranks = recipe.distributed.ranks;
  if (expert_ranks(recipe) == 1) return ranks > 1 ? kEachChannel : 0;
  return (ranks > expert_ranks(recipe) ? 3 : 2) * kEachChannel;
}

Arrangement arrangement_of(const MemoryPlan& memory) {
  Arrangement arrangement{.sharded = memory.sharded};
  for (const PartitionPlan& partition : memory.partitions)
    arrangement.targets.push_back(partition.target);
  return arrangement;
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

Planner::Planner(const Setup& setup, const Variant& variant, const Model& meta_model,
                 const Arrangement& arrangement)
    : setup_(&setup),
      optimizer_(variant.optimizer),
      meta_model_(meta_model),
      fixed_{.sharded = arrangement.sharded, .expert_ranks = meta_model.parallelism.expert_ranks},
      longest_example_(variant.longest_example),
      longest_row_(setup.longest_row()) {
  for (const Target& target : arrangement.targets) {
    const std::int64_t wanted = setup.recipe.memory.budget.value_or(target.memory);
    fixed_.partitions.push_back({.target = target, .budget = std::min(wanted, target.memory)});
  }
  const std::int64_t ranks = setup.recipe.distributed.ranks;
  count_whole_model();
  const Model held =
      ranks == 1
          ? meta_model
          : make_meta_model(
                variant.source, meta_model.embedding.value.scalar_type(), purpose_of(meta_model),
                {World({.ranks = ranks}), arrangement.sharded, {}, fixed_.expert_ranks});
  units_ = count_held(held);
  if (variant.teacher) count_teacher(*variant.teacher);
  if (meta_model.tower) count_pictures();
  workload_.on_gpu = std::ranges::all_of(arrangement.targets, &Target::gpu);
  // Pinned memory can't be swapped out, so the system is left some.
  const std::int64_t whole_host = arrangement.targets.front().host;
  host_ = std::min(whole_host, setup.recipe.memory.host_budget.value_or(whole_host / 8 * 7));
  if (arrangement.targets.front().gpu()) fixed_.host_runtime = kHostRuntime;
  require_host(fixed_, host_, setup.recipe);
  count_reliefs(variant, held);

  const StepSchedulerRecipe& steps = setup.recipe.step_scheduler;
  workload_.layers = meta_model.layers();
  workload_.quantized = !meta_model.packed.empty();
  workload_.group = setup.objective.examples_per_row;
  // A rank that is dealt short examples can have more than its even share.
  const std::int64_t batch = setup.schedule.largest_batch();
  workload_.most_examples =
      setup.objective.examples_per_row *
      steps.local_batch_size.value_or(std::min(batch, 2 * round_up(batch, ranks) / ranks));
  const auto& rollouts = setup.objective.rollouts;
  limit_length(rollouts ? rollouts->max_completion_length : longest_example_);
}

void Planner::count_reliefs(const Variant& variant, const Model& held) {
  Reliefs reliefs{.units = held.units(),
                  .movable = fixed_.is_split() ? Placement() : held.movable(),
                  .on_gpu = fixed_.partitions.front().target.gpu(),
                  .model = frozen_weights(variant.source, meta_model_)};
  if (meta_teacher_ && !fixed_.is_split() && !fixed_.sharded) {
    const Placement own = meta_teacher_->model.movable();
    reliefs.teacher = frozen_weights(variant.teacher.value(), meta_teacher_->model);
    reliefs.movable.embedding = reliefs.movable.embedding || own.embedding;
    reliefs.movable.head = reliefs.movable.head || own.head;
    reliefs.movable.teacher_layers = own.layers;
  }
  reliefs.optimizer.resize(held.units().count());
  reliefs.gradients.resize(held.units().count());
  for (const Parameter& parameter : held.parameters) {
    const auto bytes = Optimizer::offloadable(parameter, optimizer_);
    reliefs.optimizer[parameter.unit].freed += bytes.optimizer;
    reliefs.optimizer[parameter.unit].on_host += bytes.optimizer_on_host;
    reliefs.gradients[parameter.unit].freed += bytes.gradient;
    reliefs.gradients[parameter.unit].on_host += bytes.gradient_on_host;
  }
  reliefs.decoding_steps = decoding_steps(*setup_);
  reliefs_ = std::make_shared<const Reliefs>(std::move(reliefs));

  if (const auto forced = forced_placement()) {
    workload_.least = reliefs_->of(forced->within(reliefs_->movable));
    if (const std::int64_t room = std::max<std::int64_t>(host_ - least_of_host(fixed_), 0);
        workload_.least.host > room) {
      throw InputError("FTUNE_ON_HOST asks for {} of the host's memory, but there is room for {}",
                       human_bytes(workload_.least.host), human_bytes(room));
    }
  } else {
    workload_.ladder = [shared = reliefs_] { return shared->ladder(); };
  }
}

void Planner::count_runtime() {
  for (PartitionPlan& partition : fixed_.partitions) {
    if (!partition.target.gpu()) {
      partition.runtime = kHostRuntime + fixed_.save_buffer + fixed_.for_pictures();
      continue;
    }
    const std::int64_t pinned = fixed_.host_weights + fixed_.save_buffer + fixed_.kept_tokens;
    partition.runtime =
        kContext + kLooseTensors + nccl_bytes(setup_->recipe) + pinned / kPinnedPerPageTableByte;
    if (setup_->objective.rollouts) partition.runtime += kRollouts;
    if (setup_->data.questions) partition.runtime += kRollouts;
  }
}

void Planner::limit_length(std::int64_t tokens) {
  length_limit_ = workload_.longest_example = tokens;
  if (setup_->objective.rollouts) {
    workload_.shared_tokens = longest_example_;
    workload_.group = setup_->objective.rollouts->group_size;
    workload_.longest_example += longest_example_;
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
  const Dataset& examples = setup_->data.train;
  const std::int64_t usual =
      setup_->objective.rollouts
          ? longest()
          : std::min(tokens, examples.token_count() / std::max<std::int64_t>(examples.size(), 1));
  const std::int64_t in_step =
      setup_->schedule.largest_batch() * setup_->objective.examples_per_row;
  workload_.step_tokens = usual * in_step / setup_->recipe.distributed.ranks;
  workload_.usual_tokens = std::min(usual * workload_.most_examples, workload_.step_tokens);
  workload_.attention_weights = attention_as_weights(meta_model_.description, usual);
  workload_.tower_weights = picture_weights_ / std::max<std::int64_t>(usual * workload_.group, 1);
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
      shape.longest_prompt = longest_example_;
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
    MemoryUse demand = measure(meta_model, plan, teacher, meta_model.tuning.training);
    demand.reference_bytes = has_gpu ? std::max(demand.reference_bytes, other_references) : 0;
    demand.reference_bytes +=
        demand.host_bytes / kPinnedPerPageTableByte;  // Also beside the arena.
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

// What is left of that much for offloading and for placements.
std::int64_t Planner::host_room(std::int64_t host) const {
  if (!workload_.on_gpu) return 0;
  return host - kHostRuntime - fixed_.save_buffer - fixed_.host_weights - fixed_.for_pictures();
}

std::optional<MemoryPlan> Planner::fastest(Limits limits) const {
  std::vector<std::int64_t>& memory = limits.memory;
  for (std::size_t i = memory.size(); i < fixed_.partitions.size(); ++i)
    memory.push_back(fixed_.partitions[i].budget);
  Workload workload = within_host(workload_, fixed_, host_);
  if (limits.resident) workload.ladder = nullptr;
  Room room{.host = host_room(host_), .staging = fixed_.partitions.front().staging};
  if (limits.pinned)
    room.host = std::min(room.host, *limits.pinned - fixed_.host_weights - fixed_.kept_tokens);
  for (std::size_t i = 0; i < memory.size(); ++i)
    room.arenas.push_back(memory[i] - fixed_.partitions[i].resident());

  const auto search = [&](std::int64_t pages) {
    if (rollouts_) room.rollouts = rollouts_->shares(pages);
    const auto plan = limits.chunking ? fastest_policy(workload, room, *limits.chunking)
                                      : fastest_plan(workload, room);
    return plan ? std::optional(completed(*plan, pages)) : std::nullopt;
  };
  if (!rollouts_) return search(0);
  if (limits.chunking) return search(rollouts_->pages_in_all(limits.chunking->rollout_bytes));

  const std::int64_t references = workload.measure(leanest_plan(workload, 0)).reference_bytes;
  const auto pages_with = [&](std::int64_t freed) {
    std::vector<std::int64_t> rooms = room.arenas;
    rooms.front() += freed;
    // Rollouts can't shrink later, when the driver turns out to hold some of the card.
    for (std::size_t i = 0; i < rooms.size(); ++i) rooms[i] -= references + memory[i] / 32;
    return rollouts_->pages_within(rooms);
  };
  std::optional<MemoryPlan> found = search(pages_with(0));
  if (!found || found->plan.placement == Placement() || !workload.ladder) return found;
  // The KV cache may have what the placement frees. Streamed layers take as long for one sequence
  // as for many, so once there are any, it may have the room of all.
  std::int64_t freed = reliefs_->of(found->plan.placement).freed;
  for (const Relief& relief : workload.ladder()) {
    if (found->plan.placement.layers > 0 && !relief.placement.head && relief.host <= room.host)
      freed = relief.freed;
  }
  std::optional<MemoryPlan> roomier = search(pages_with(freed));
  return roomier ? roomier : found;
}

MemoryPlan Planner::leanest(std::optional<std::int64_t> host) const {
  const std::int64_t bytes = host.value_or(host_);
  return completed(leanest_plan(within_host(workload_, fixed_, bytes), host_room(bytes)),
                   rollouts_ ? rollouts_->least_pages : 0);
}

// Saves come last, and leave half of what is spare to others.
void Planner::grow_save_buffer(MemoryPlan& memory) const {
  PartitionPlan& first = memory.partitions.front();
  const bool on_gpu = first.target.gpu();
  const std::int64_t spare = on_gpu ? host_ - memory.host_peak() : first.spare();
  const std::int64_t per_device_byte = on_gpu ? kPinnedPerPageTableByte : 1;
  const std::int64_t more =
      std::max<std::int64_t>(0, std::min({ample_save_buffer_ - memory.save_buffer, spare / 2,
                                          first.spare() * per_device_byte}));
  memory.save_buffer += more;
  first.runtime += more / per_device_byte;
}

MemoryPlan Planner::completed(Plan plan, std::int64_t pages) const {
  plan.rollout_shares =
      rollouts_ ? rollouts_->shares(pages) : std::vector<std::int64_t>(fixed_.partitions.size());
  if (rollouts_ && plan.chunking.rollout_bytes == 0)
    plan.chunking.rollout_bytes = rollouts_->bytes(pages);
  const MemoryUse demand = workload_.measure(plan);
  const Layout training = lay_out(demand.scratch);
  const Layout validating =
      lay_out(measure(meta_model_, plan, meta_teacher_, /*training=*/false).scratch);

  MemoryPlan whole = fixed_;
  whole.plan = plan;
  whole.offloaded = demand.host_bytes;
  reliefs_->apply(whole);
  const Relief relief = reliefs_->of(plan.placement);
  const Chunking& chunking = plan.chunking;
  const auto pieces = [&](std::int64_t size) {
    return round_up(chunking.most_tokens, size) / size;
  };
  whole.moved_each_micro_batch = 2 * (whole.offloaded + relief.streamed) + relief.teacher_streamed +
                                 relief.each_micro_batch +
                                 pieces(chunking.tile) * relief.each_tile +
                                 pieces(chunking.loss_chunk) * relief.each_loss_chunk;
  whole.moved_each_step = relief.each_step;
  whole.extra_time = extra_time(workload_, plan, relief, whole.offloaded);
  whole.tower_share = share_of_tower(workload_);
  whole.traffic.sent_each_micro_batch +=
      bytes_between_partitions(meta_model_, plan.chunking.most_tokens) +
      whole.traffic.sent_each_token * plan.chunking.most_tokens;
  const std::int64_t page_tables = whole.offloaded / kPinnedPerPageTableByte;
  for (std::int64_t i = 0; i < std::ssize(whole.partitions); ++i) {
    PartitionPlan& partition = whole.partitions[i];
    partition.runtime += page_tables;
    partition.references = demand.reference_bytes - page_tables;
    partition.peak_live_bytes = peak_live_bytes(demand.scratch, i);
    partition.while_validating = validating.size(i);
    partition.rollouts = plan.rollout_shares[i];
    partition.arena = std::max({training.size(i), partition.while_validating, partition.rollouts});
  }
  grow_save_buffer(whole);
  return whole;
}

}  // namespace ftune
