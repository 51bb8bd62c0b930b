#include "stages/memory_plan.hpp"

#include <algorithm>
#include <ranges>
#include <set>
#include <vector>

#include <fmt/ranges.h>

#include "checkpoint/writer.hpp"
#include "engine/engine.hpp"
#include "engine/optimizer.hpp"
#include "plan/search.hpp"
#include "stages/grpo/explorer.hpp"
#include "stages/grpo/reference.hpp"
#include "stages/ranks.hpp"
#include "support/error.hpp"
#include "support/host.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"
#include "tensor/device.hpp"

namespace ftune {
namespace {

constexpr std::int64_t kMebibyte = 1 << 20;
// On a GPU, as measured on an H100, whose context is the largest: the context with the kernels and
// cuBLAS, and then what the allocator needs for tensors that lie outside the arena.
constexpr std::int64_t kBareContext = 520 * kMebibyte;
constexpr std::int64_t kContext = 760 * kMebibyte;
constexpr std::int64_t kLooseTensors = 128 * kMebibyte;
constexpr std::int64_t kRollouts = 256 * kMebibyte;  // Their kernels and captured graphs.
constexpr std::int64_t kNccl = 768 * kMebibyte;      // An allowance, not a measurement.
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

// Experts, Mamba and norms with an offset have no kernels yet. The temporaries of their references
// lie outside the arena, so such a model works in the CPU's small pieces, and gets an allowance.
bool lacks_kernels(const Model& outline) {
  return !outline.can_be_captured() || outline.description.final_norm.offset != 0;
}

std::int64_t allowance_for_references(const Model& outline, std::int64_t longest) {
  constexpr std::int64_t kBytesForEachElement = 256;  // Counted from the code of Mamba's.
  return kBytesForEachElement * outline.description.width * std::max<std::int64_t>(longest, 1024);
}

// One way to run the recipe: as it stands, or with a change that might make it fit.
class Planner {
 public:
  Planner(const Setup& setup, Target target, bool sharded)
      : Planner(setup, setup.source, setup.outline, target, sharded) {}

  Planner(const Setup& setup, const ModelSource& source, const Model& outline, Target target,
          bool sharded)
      : setup_(&setup), outline_(&outline), fixed_{.sharded = sharded, .target = target} {
    const std::int64_t ranks = setup.recipe.distributed.ranks;
    count_whole_model();
    if (ranks == 1) {
      count_held(outline);
    } else {
      count_held(outline_model(source, outline.embedding.value.scalar_type(),
                               outline.tuning.training ? Purpose::training : Purpose::inference,
                               {Team({.ranks = ranks}), sharded}));
    }
    fixed_.budget = setup.recipe.memory.budget.value_or(target.memory);
    fixed_.runtime = target.gpu ? kContext + kLooseTensors : kHostRuntime + fixed_.save_buffer;
    if (target.gpu && setup.recipe.grpo) fixed_.runtime += kRollouts;
    if (target.gpu && ranks > 1) fixed_.runtime += kNccl;
    host_room_ = target.gpu ? target.host - kHostRuntime - fixed_.save_buffer : 0;

    const StepSchedulerRecipe& steps = setup.recipe.step_scheduler;
    workload_.measure = [&outline](const Plan& plan) {
      return outline.tuning.training ? measure_training(outline, plan)
                                     : measure_scoring(outline, plan.cuts);
    };
    workload_.layers = outline.layers();
    workload_.quantized = !outline.packed.empty();
    workload_.on_gpu = target.gpu && !lacks_kernels(outline);
    // A rank that is dealt short examples can have more than its even share.
    workload_.most_examples = steps.local_batch_size.value_or(
        std::min(steps.global_batch_size, 2 * round_up(steps.global_batch_size, ranks) / ranks));
    limit_length(setup.recipe.grpo ? setup.recipe.grpo->max_completion_length
                                   : setup.longest_example());
    if (target.gpu && lacks_kernels(outline))
      fixed_.runtime += allowance_for_references(outline, longest());
  }

  std::int64_t longest() const { return workload_.longest_example; }
  // Of an example, or in GRPO of a completion.
  std::int64_t length_limit() const { return length_limit_; }

  bool allows(const Cuts& cuts) const {
    return cuts.most_tokens >= longest() && cuts.most_examples == workload_.most_examples &&
           cuts.rollout_bytes >= least_for_rollouts_;
  }

  void limit_length(std::int64_t tokens) {
    length_limit_ = workload_.longest_example = tokens;
    if (!setup_->recipe.grpo) {
      workload_.most_tokens = std::max(
          tokens, std::min(tokens * workload_.most_examples, setup_->data.train.token_count()));
      return;
    }
    RolloutShape shape = rollout_shape(*setup_);
    shape.longest_completion = tokens;
    workload_.shared_tokens = shape.longest_prompt;
    workload_.group = shape.group;
    workload_.longest_example += shape.longest_prompt;
    workload_.most_tokens = longest() * workload_.most_examples;
    least_for_rollouts_ = Rollout::least_bytes(*outline_, shape);
    ample_for_rollouts_ = Rollout::ample_bytes(*outline_, shape);
  }

  std::optional<MemoryPlan> fastest(std::int64_t memory,
                                    const std::optional<Cuts>& cuts = {}) const {
    const Room room{memory - fixed_.resident(), host_room_};
    // Rollouts can't shrink later, when the driver turns out to hold some of the card.
    const std::int64_t for_rollouts =
        cuts ? cuts->rollout_bytes
             : std::max(least_for_rollouts_,
                        std::min(room.arena - memory / 32, ample_for_rollouts_));
    if (room.arena < std::max(fixed_.staging, for_rollouts)) return std::nullopt;
    const auto plan =
        cuts ? fastest_placement(workload_, room, *cuts) : fastest_plan(workload_, room);
    return plan ? std::optional(completed(*plan, for_rollouts)) : std::nullopt;
  }

  std::int64_t least_needed() const {
    return completed(leanest_plan(workload_, host_room_), least_for_rollouts_).peak();
  }
  const MemoryPlan& fixed() const { return fixed_; }

 private:
  struct State {
    std::int64_t masters = 0;
    std::int64_t others = 0;  // Moments, and any reference policy.
  };
  State state_of(const Model& model) const {
    if (!model.tuning.training) return {};
    const Recipe& recipe = setup_->recipe;
    State state{.others = Optimizer::state_bytes(model.parameters, recipe.optimizer)};
    if (needs_reference(recipe)) state.others += ReferencePolicy::bytes(model);
    for (const Parameter& parameter : model.parameters) {
      if (parameter.tuned) state.masters += parameter.value.numel() * std::int64_t{sizeof(float)};
    }
    return state;
  }

  // `held` is the model as rank 0 has it.
  void count_held(const Model& held) {
    Storages storages;
    for (const Parameter& parameter : held.parameters) {
      fixed_.weights += storages.add(parameter.value);
      fixed_.training_state += storages.add(parameter.master) + storages.add(parameter.gradient);
    }
    for (const auto& [name, weight] : held.packed) fixed_.weights += weight.bytes();
    fixed_.exchange = held.exchange->overhead();
    if (!held.tuning.training) return;
    const auto [masters, others] = state_of(held);
    fixed_.training_state += others;
    fixed_.save_buffer = CheckpointWriter::buffer_bytes(masters + others);
  }

  void count_whole_model() {
    const Tensor& table = outline_->embedding.value;
    for (const Parameter& parameter : outline_->parameters)
      workload_.layer_weights += parameter.value.numel();
    workload_.layer_weights -= table.numel() * (outline_->description.tied ? 1 : 2);
    // A whole matrix exists only when it is drawn at random, but this is far below any arena.
    if (fixed_.sharded && setup_->source.random_weights)
      fixed_.staging = table.numel() * table.element_size();
    for (const auto& [name, weight] : outline_->packed) {
      workload_.layer_weights += weight.rows * weight.columns;
      fixed_.staging =
          std::max(fixed_.staging, weight.rows * weight.columns * table.element_size());
    }
    if (!outline_->tuning.training) return;

    const Recipe& recipe = setup_->recipe;
    const auto [masters, others] = state_of(*outline_);
    fixed_.checkpoint = masters + others;
    const StepSchedule& schedule = setup_->schedule;
    const Interval every = recipe.step_scheduler.ckpt_every_steps;
    const std::int64_t interval = every.each_epoch ? schedule.steps_per_epoch() : every.steps;
    const std::int64_t saves = round_up(schedule.total_steps(), interval) / interval;
    // Besides those that are kept: the one being written, and the best.
    const std::int64_t at_once =
        recipe.checkpoint.keep_last.value_or(saves) + (setup_->data.validation ? 2 : 1);
    fixed_.disk = std::min(saves, at_once) * fixed_.checkpoint + masters;
  }

  MemoryPlan completed(const Plan& plan, std::int64_t for_rollouts) const {
    MemoryPlan whole = fixed_;
    whole.plan = plan;
    whole.plan.cuts.rollout_bytes = for_rollouts;
    const Demand demand = workload_.measure(plan);
    whole.most_alive = most_alive(demand.scratch);
    whole.while_validating = lay_out(measure_scoring(*outline_, plan.cuts).scratch).size;
    whole.arena = std::max({lay_out(demand.scratch).size, whole.while_validating, for_rollouts});
    whole.offloaded = demand.host_bytes;
    return whole;
  }

  const Setup* setup_;
  const Model* outline_;
  MemoryPlan fixed_;
  Workload workload_;
  std::int64_t host_room_ = 0;
  std::int64_t length_limit_ = 0;
  std::int64_t least_for_rollouts_ = 0;
  std::int64_t ample_for_rollouts_ = 0;
};

// Each of these is tried, so what is named does fit.
std::vector<std::string> changes_that_fit(const Setup& setup, Target target, bool sharded) {
  std::vector<std::string> changes;
  Planner planner(setup, target, sharded);
  const std::int64_t budget = planner.fixed().budget;
  if (setup.recipe.distributed.ranks > 1 && !sharded &&
      Planner(setup, target, /*sharded=*/true).least_needed() <= budget)
    changes.emplace_back("distributed.strategy: shard");
  const auto too_long = [&](std::int64_t tokens) {
    planner.limit_length(tokens);
    return planner.least_needed() > budget;
  };
  constexpr std::int64_t kLengthStep = 64;
  const auto steps = std::views::iota(std::int64_t{1}, planner.length_limit() / kLengthStep + 1);
  const auto fitting = std::ranges::partition_point(
                           steps, [&](std::int64_t n) { return !too_long(n * kLengthStep); }) -
                       steps.begin();
  if (fitting > 0)
    changes.push_back(fmt::format(
        "{}: {}", setup.recipe.grpo ? "grpo.max_completion_length" : "model.max_seq_length",
        static_cast<std::int64_t>(fitting) * kLengthStep));

  ModelSource changed = setup.source;
  std::vector<std::string> words;
  const auto try_with = [&](const std::string& word) {
    words.push_back(word);
    const Model outline =
        outline_model(changed, setup.outline.embedding.value.scalar_type(), Purpose::training);
    if (Planner(setup, changed, outline, target, sharded).least_needed() > budget) return false;
    changes.push_back(fmt::format("{}", fmt::join(words, " and ")));
    return true;
  };
  if (!changed.lora) {
    changed.lora.emplace();
    if (try_with("a lora section")) return changes;
  }
  if (!changed.four_bit()) {
    changed.quantize = true;
    try_with("model.quantization: nf4");
  }
  return changes;
}

MemoryPlan claim_memory(const Setup& setup, MemoryPlan planned, at::Device device) {
  if (!device.is_cuda()) return planned;
  // The plan counts these, and they have been taken already.
  const std::int64_t own = kBareContext + (setup.recipe.distributed.ranks > 1 ? kNccl : 0);
  const std::int64_t available = free_memory(device) + own;
  if (available < planned.peak()) {
    const auto leaner =
        Planner(setup, planned.target, planned.sharded).fastest(available, planned.plan.cuts);
    if (!leaner) {
      throw Error(
          "only {} of the GPU is free, and this run needs {}. Close the programs that use it, or "
          "set memory.budget to plan for less",
          human_bytes(available), human_bytes(planned.peak()));
    }
    planned = *leaner;
    log::warn("only {} of the GPU is free, so: {}. The results stay the same",
              human_bytes(available), describe(planned.plan, setup.outline.layers()));
  }
  limit_memory(device, planned.budget - kContext);
  return planned;
}

// In the order of preference.
std::vector<Planner> planners_for(const Setup& setup, Target target) {
  const std::int64_t ranks = setup.recipe.distributed.ranks;
  const Strategy strategy = setup.recipe.distributed.strategy;
  std::vector<Planner> planners;
  if (ranks == 1 || strategy != Strategy::shard)
    planners.emplace_back(setup, target, /*sharded=*/false);
  if (ranks > 1 && strategy != Strategy::replicate)
    planners.emplace_back(setup, target, /*sharded=*/true);
  return planners;
}

}  // namespace

Target target_of(at::Device device, const Recipe& recipe, const Team& team) {
  const std::int64_t neighbours = team.seat().local_ranks;
  const auto least = [&](std::int64_t own) { return -team.largest(-own); };
  return {.gpu = device.is_cuda(),
          .memory = least(total_memory(device) / (shares_device(recipe, device) ? neighbours : 1)),
          .host = least(host_memory() / neighbours)};
}

MemoryPlan plan_memory(const Setup& setup, Target target, const std::optional<Cuts>& cuts) {
  const std::int64_t budget = setup.recipe.memory.budget.value_or(target.memory);
  const std::string holder =
      fmt::format("{} {}", setup.recipe.distributed.ranks > 1 ? "each rank's share of the" : "the",
                  target.gpu ? "GPU" : "host");
  if (budget > target.memory) {
    throw InputError("memory.budget is {}, but {} has only {}. Lower it, or use auto",
                     human_bytes(budget), holder, human_bytes(target.memory));
  }
  const std::vector<Planner> planners = planners_for(setup, target);
  for (const Planner& planner : planners) {
    if (cuts && planner.allows(*cuts)) {
      if (auto plan = planner.fastest(budget, cuts)) return *plan;
    }
    if (auto plan = planner.fastest(budget)) return *plan;
  }

  const Planner& planner = *std::ranges::min_element(planners, {}, &Planner::least_needed);
  const std::vector<std::string> changes = changes_that_fit(setup, target, planner.fixed().sharded);
  throw InputError(
      "this needs at least {}, of which {} for weights and {} for gradients and the optimizer, "
      "with "
      "examples of up to {} tokens, but {} {}. {}",
      human_bytes(planner.least_needed()), human_bytes(planner.fixed().weights),
      human_bytes(planner.fixed().training_state), human_count(planner.longest()),
      setup.recipe.memory.budget ? "memory.budget is" : holder + " has", human_bytes(budget),
      changes.empty() ? "Choose a smaller model"
                      : fmt::format("It would fit with {}", fmt::join(changes, "; or with ")));
}

MemoryPlan settle_memory(const Setup& setup, at::Device device, const Team& team,
                         const std::optional<Cuts>& cuts) {
  const Target target = target_of(device, setup.recipe, team);
  MemoryPlan memory;
  team.together([&] { memory = claim_memory(setup, plan_memory(setup, target, cuts), device); });
  return memory;
}

std::string describe_strategy(const Setup& setup, const MemoryPlan& memory) {
  const std::int64_t ranks = setup.recipe.distributed.ranks;
  if (ranks == 1) return "none";
  return fmt::format("{} over {} ranks", memory.sharded ? "shard" : "replicate", ranks);
}

std::string describe(const Plan& plan, std::int64_t layers) {
  const auto& [trimmed, rerun, offloaded] = plan.placement;
  std::string text = fmt::format("up to {} tokens at a time", human_count(plan.cuts.most_tokens));
  if (plan.cuts.tile < plan.cuts.most_tokens)
    text += fmt::format(", {} in an MLP", human_count(plan.cuts.tile));
  if (trimmed == 0) return text + "; all activations are kept";
  text += fmt::format("; of {} layers", layers);
  if (trimmed > rerun) text += fmt::format(", {} recompute their projections", trimmed - rerun);
  if (rerun > 0) text += fmt::format(", {} recompute everything", rerun);
  if (offloaded > 0)
    text += fmt::format(", {} offload to the host", std::min(offloaded, layers - 1));
  return text;
}

}  // namespace ftune
