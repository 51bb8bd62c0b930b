#include "stages/planner.hpp"

#include <algorithm>
#include <set>

#include "checkpoint/writer.hpp"
#include "engine/engine.hpp"
#include "engine/optimizer.hpp"
#include "ops/trace.hpp"
#include "plan/deal.hpp"
#include "stages/grpo/explorer.hpp"
#include "stages/grpo/reference.hpp"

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

State state_of(std::span<const Parameter> parameters, const Recipe& recipe) {
  State state{.others = Optimizer::state_bytes(parameters, recipe.optimizer)};
  if (needs_reference(recipe)) state.others += ReferencePolicy::bytes(parameters);
  for (const Parameter& parameter : parameters) {
    if (parameter.tuned) state.masters += parameter.value.numel() * std::int64_t{sizeof(float)};
  }
  return state;
}

// The stream goes to each other site that has layers, and back to the first. So does its gradient.
std::int64_t bytes_between_sites(const Model& outline, std::int64_t tokens) {
  const std::int64_t stops = std::ranges::count_if(
      std::span(outline.sites()).subspan(1), [](const Site& site) { return site.layers > 0; });
  const std::int64_t columns = 2 * outline.description.width + outline.gradient_margin();
  return (stops > 0 ? stops + 1 : 0) * tokens * columns * outline.head.weight.element_size();
}

Demand measure(const Model& outline, const Plan& plan) {
  return outline.tuning.training ? measure_training(outline, plan)
                                 : measure_scoring(outline, plan.cuts);
}

}  // namespace

std::int64_t nccl_bytes(const Recipe& recipe) {
  constexpr std::int64_t kEachChannel = 768 * kMebibyte;
  const std::int64_t ranks = recipe.distributed.ranks;
  if (expert_ranks(recipe) == 1) return ranks > 1 ? kEachChannel : 0;
  return (ranks > expert_ranks(recipe) ? 3 : 2) * kEachChannel;
}

Planner::Planner(const Setup& setup, const ModelSource& source, const Model& outline,
                 const Arrangement& arrangement)
    : setup_(&setup),
      outline_(outline),
      fixed_{.sharded = arrangement.sharded, .expert_ranks = outline.spread.expert_ranks} {
  for (const Target& target : arrangement.targets) {
    const std::int64_t wanted = setup.recipe.memory.budget.value_or(target.memory);
    fixed_.sites.push_back({.target = target, .budget = std::min(wanted, target.memory)});
  }
  const std::int64_t ranks = setup.recipe.distributed.ranks;
  count_whole_model();
  if (ranks == 1) {
    count_held(outline);
  } else {
    count_held(
        outline_model(source, outline.embedding.value.scalar_type(),
                      outline.tuning.training ? Purpose::training : Purpose::inference,
                      {Team({.ranks = ranks}), arrangement.sharded, {}, fixed_.expert_ranks}));
  }
  const bool on_gpus = std::ranges::all_of(arrangement.targets, &Target::gpu);
  host_room_ = on_gpus ? arrangement.targets.front().host - kHostRuntime - fixed_.save_buffer : 0;

  const StepSchedulerRecipe& steps = setup.recipe.step_scheduler;
  workload_.layers = outline.layers();
  workload_.quantized = !outline.packed.empty();
  workload_.on_gpu = on_gpus;
  // A rank that is dealt short examples can have more than its even share.
  workload_.most_examples = steps.local_batch_size.value_or(
      std::min(steps.global_batch_size, 2 * round_up(steps.global_batch_size, ranks) / ranks));
  limit_length(setup.recipe.grpo ? setup.recipe.grpo->max_completion_length
                                 : setup.longest_example());
}

void Planner::count_whole_model() {
  const Tensor& table = outline_.embedding.value;
  for (const Parameter& parameter : outline_.parameters)
    workload_.layer_weights += parameter.value.numel();
  workload_.layer_weights -= table.numel() * (outline_.description.tied ? 1 : 2);
  // A whole matrix exists only when it is drawn at random, but this is far below any arena.
  std::int64_t& staging = fixed_.sites.front().staging;
  if (fixed_.sharded && setup_->source.random_weights)
    staging = table.numel() * table.element_size();
  for (const PackedWeight& packed : outline_.packed) {
    const std::int64_t elements = packed.weight.rows * packed.weight.columns;
    workload_.layer_weights += elements;
    staging = std::max(staging, elements * table.element_size());
  }
  if (!outline_.tuning.training) return;

  const Recipe& recipe = setup_->recipe;
  const auto [masters, others] = state_of(outline_.parameters, recipe);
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
void Planner::count_held(const Model& held) {
  units_.resize(held.units().count());
  Storages storages;
  std::int64_t saved = 0;
  for (const Parameter& parameter : held.parameters) {
    Held& unit = units_[parameter.unit];
    unit.weights += storages.add(parameter.value);
    unit.training_state += storages.add(parameter.master) + storages.add(parameter.gradient);
    if (!held.tuning.training) continue;
    const auto [masters, others] = state_of({&parameter, 1}, setup_->recipe);
    unit.training_state += others;
    saved += masters + others;
  }
  for (const PackedWeight& packed : held.packed)
    units_[packed.unit].weights += packed.weight.bytes();
  exchange_references_ =
      ops::most_reference_bytes([&] { fixed_.traffic = held.exchange->overhead(); });
  fixed_.sites.front().exchange = fixed_.traffic.buffers;
  if (held.tuning.training) fixed_.save_buffer = CheckpointWriter::buffer_bytes(saved);
}

void Planner::count_runtime() {
  for (SitePlan& site : fixed_.sites) {
    if (!site.target.gpu()) {
      site.runtime = kHostRuntime + fixed_.save_buffer;
      continue;
    }
    site.runtime = kContext + kLooseTensors + nccl_bytes(setup_->recipe);
    if (setup_->recipe.grpo) site.runtime += kRollouts;
  }
}

void Planner::limit_length(std::int64_t tokens) {
  length_limit_ = workload_.longest_example = tokens;
  if (setup_->recipe.grpo) {
    const RolloutShape shape = rollout_shape(*setup_);
    workload_.shared_tokens = shape.longest_prompt;
    workload_.group = shape.group;
    workload_.longest_example += shape.longest_prompt;
    workload_.most_tokens = longest() * workload_.most_examples;
  } else {
    workload_.most_tokens = std::max(
        tokens, std::min(tokens * workload_.most_examples, setup_->data.train.token_count()));
  }
  count_runtime();
  split_by_memory();
}

// Gives each site this many layers.
void Planner::split(const std::vector<std::int64_t>& layers) {
  for (std::size_t i = 0; i < layers.size(); ++i) {
    SitePlan& site = fixed_.sites[i];
    site.layers = layers[i];
    site.weights = site.training_state = 0;
  }
  outline_ = outline_.split_like(fixed_.spread(Team()).sites);
  for (std::int64_t unit = 0; unit < std::ssize(units_); ++unit) {
    SitePlan& site = fixed_.sites[outline_.spread.site_of(unit)];
    site.weights += units_[unit].weights;
    site.training_state += units_[unit].training_state;
  }
  std::int64_t other_references = exchange_references_;
  if (setup_->recipe.grpo) {
    RolloutShape shape = rollout_shape(*setup_);
    shape.longest_completion = length_limit_;
    rollouts_.emplace(outline_, shape);
    other_references = std::max(
        {other_references, rollouts_->prefill_reference_bytes, rollouts_->step_reference_bytes});
  }
  const bool has_gpu = std::ranges::any_of(fixed_.sites, &Target::gpu, &SitePlan::target);
  workload_.measure = [=, outline = outline_](const Plan& plan) {
    Demand demand = measure(outline, plan);
    demand.reference_bytes = has_gpu ? std::max(demand.reference_bytes, other_references) : 0;
    return demand;
  };
}

// An even split shows what each site needs besides its layers, and they are dealt by what is left.
void Planner::split_by_memory() {
  std::vector<std::int64_t> bytes(outline_.layers());
  for (std::int64_t layer = 0; layer < outline_.layers(); ++layer) {
    const Held& unit = units_[Units::of_layer(layer)];
    bytes[layer] = unit.weights + unit.training_state;
  }
  std::vector<std::int64_t> rooms(fixed_.sites.size(), 1);
  split(deal_layers(bytes, rooms));
  if (!fixed_.is_split()) return;

  std::ranges::transform(leanest().sites, rooms.begin(), &SitePlan::spare);
  for (std::int64_t layer = 0; layer < outline_.layers(); ++layer)
    rooms[outline_.spread.site_of(Units::of_layer(layer))] += bytes[layer];
  split(deal_layers(bytes, rooms));
}

bool Planner::allows(const Cuts& cuts) const {
  return cuts.most_tokens >= longest() && cuts.most_examples == workload_.most_examples &&
         (!rollouts_ || cuts.rollout_bytes >= rollouts_->bytes(rollouts_->least_pages));
}

std::optional<MemoryPlan> Planner::fastest(const std::optional<Cuts>& cuts,
                                           std::vector<std::int64_t> memory) const {
  for (std::size_t i = memory.size(); i < fixed_.sites.size(); ++i)
    memory.push_back(fixed_.sites[i].budget);
  Room room{.host = host_room_};
  std::vector<std::int64_t> for_rollouts;
  for (std::size_t i = 0; i < memory.size(); ++i) {
    room.arenas.push_back(memory[i] - fixed_.sites[i].resident());
    if (room.arenas[i] < fixed_.sites[i].staging) return std::nullopt;
    // Rollouts can't shrink later, when the driver turns out to hold some of the card.
    for_rollouts.push_back(room.arenas[i] - memory[i] / 32);
  }
  std::int64_t pages = 0;
  if (rollouts_) {
    const std::int64_t references = workload_.measure(leanest_plan(workload_, 0)).reference_bytes;
    for (std::int64_t& bytes : for_rollouts) bytes -= references;
    pages =
        cuts ? rollouts_->pages_in_all(cuts->rollout_bytes) : rollouts_->pages_within(for_rollouts);
    room.rollouts = rollouts_->shares(pages);
  }
  const auto plan =
      cuts ? fastest_placement(workload_, room, *cuts) : fastest_plan(workload_, room);
  return plan ? std::optional(completed(*plan, pages)) : std::nullopt;
}

MemoryPlan Planner::leanest() const {
  return completed(leanest_plan(workload_, host_room_), rollouts_ ? rollouts_->least_pages : 0);
}

MemoryPlan Planner::completed(Plan plan, std::int64_t pages) const {
  plan.rollout_shares =
      rollouts_ ? rollouts_->shares(pages) : std::vector<std::int64_t>(fixed_.sites.size());
  if (rollouts_ && plan.cuts.rollout_bytes == 0) plan.cuts.rollout_bytes = rollouts_->bytes(pages);
  const Demand demand = workload_.measure(plan);
  const Layout training = lay_out(demand.scratch);
  const Layout validating = lay_out(measure_scoring(outline_, plan.cuts).scratch);

  MemoryPlan whole = fixed_;
  whole.plan = plan;
  whole.offloaded = demand.host_bytes;
  whole.traffic.sent_each_micro_batch += bytes_between_sites(outline_, plan.cuts.most_tokens) +
                                         whole.traffic.sent_each_token * plan.cuts.most_tokens;
  for (std::int64_t i = 0; i < std::ssize(whole.sites); ++i) {
    SitePlan& site = whole.sites[i];
    site.references = demand.reference_bytes;
    site.most_alive = most_alive(demand.scratch, i);
    site.while_validating = validating.size(i);
    site.rollouts = plan.rollout_shares[i];
    site.arena = std::max({training.size(i), site.while_validating, site.rollouts});
  }
  return whole;
}

}  // namespace ftune
