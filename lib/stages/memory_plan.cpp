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

// One way to run the recipe: as it stands, or with a change that might make it fit.
class Planner {
 public:
  Planner(const Setup& setup, const Model& outline, Target target)
      : setup_(&setup), outline_(&outline) {
    count_tensors();
    fixed_.budget = setup.recipe.memory.budget.value_or(target.memory);
    fixed_.runtime = target.gpu ? kContext + kLooseTensors : kHostRuntime + fixed_.save_buffer;
    if (target.gpu && setup.recipe.grpo) fixed_.runtime += kRollouts;
    host_room_ = target.gpu ? host_memory() - kHostRuntime - fixed_.save_buffer : 0;

    const StepSchedulerRecipe& steps = setup.recipe.step_scheduler;
    workload_.measure = [&outline](const Plan& plan) {
      return outline.tuning.training ? measure_training(outline, plan)
                                     : measure_scoring(outline, plan.cuts);
    };
    workload_.layers = outline.layers();
    workload_.quantized = !outline.packed.empty();
    workload_.on_gpu = target.gpu;
    workload_.most_examples = steps.local_batch_size.value_or(steps.global_batch_size);
    limit_length(setup.recipe.grpo ? setup.recipe.grpo->max_completion_length
                                   : setup.longest_example());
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
  void count_tensors() {
    Storages storages;
    std::int64_t tuned = 0;
    for (const Parameter& parameter : outline_->parameters) {
      fixed_.weights += storages.add(parameter.value);
      fixed_.training_state += storages.add(parameter.master) + storages.add(parameter.gradient);
      if (parameter.tuned) tuned += parameter.value.numel();
      workload_.layer_weights += parameter.value.numel();
    }
    workload_.layer_weights -=
        outline_->embedding.value.numel() * (outline_->description.tied ? 1 : 2);
    for (const auto& [name, weight] : outline_->packed) {
      fixed_.weights += weight.bytes();
      workload_.layer_weights += weight.rows * weight.columns;
      // A whole matrix exists only when it is drawn at random, but this is far below any arena.
      fixed_.staging = std::max(
          fixed_.staging, weight.rows * weight.columns * outline_->embedding.value.element_size());
    }
    if (!outline_->tuning.training) return;

    const Recipe& recipe = setup_->recipe;
    const std::int64_t moments = Optimizer::state_bytes(outline_->parameters, recipe.optimizer);
    const std::int64_t masters = tuned * static_cast<std::int64_t>(sizeof(float));
    const std::int64_t reference = needs_reference(recipe) ? ReferencePolicy::bytes(*outline_) : 0;
    fixed_.training_state += moments + reference;
    fixed_.checkpoint = masters + moments + reference;
    fixed_.save_buffer = CheckpointWriter::buffer_bytes(fixed_.checkpoint);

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
std::vector<std::string> changes_that_fit(const Setup& setup, Target target) {
  std::vector<std::string> changes;
  Planner planner(setup, setup.outline, target);
  const std::int64_t budget = planner.fixed().budget;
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
    if (Planner(setup, outline, target).least_needed() > budget) return false;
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

}  // namespace

Target target_of(at::Device device) { return {device.is_cuda(), total_memory(device)}; }

MemoryPlan plan_memory(const Setup& setup, Target target, const std::optional<Cuts>& cuts) {
  const Planner planner(setup, setup.outline, target);
  const std::int64_t budget = planner.fixed().budget;
  const char* holder = target.gpu ? "GPU" : "host";
  if (budget > target.memory) {
    throw InputError("memory.budget is {}, but the {} has only {}. Lower it, or use auto",
                     human_bytes(budget), holder, human_bytes(target.memory));
  }
  if (cuts && planner.allows(*cuts)) {
    if (auto plan = planner.fastest(budget, cuts)) return *plan;
  }
  if (auto plan = planner.fastest(budget)) return *plan;

  const std::vector<std::string> changes = changes_that_fit(setup, target);
  throw InputError(
      "this needs at least {}, of which {} for weights and {} for gradients and the optimizer, "
      "with "
      "examples of up to {} tokens, but {} {}. {}",
      human_bytes(planner.least_needed()), human_bytes(planner.fixed().weights),
      human_bytes(planner.fixed().training_state), human_count(planner.longest()),
      setup.recipe.memory.budget ? "memory.budget is" : fmt::format("the {} has", holder),
      human_bytes(budget),
      changes.empty() ? "Choose a smaller model"
                      : fmt::format("It would fit with {}", fmt::join(changes, "; or with ")));
}

MemoryPlan claim_memory(const Setup& setup, MemoryPlan planned, at::Device device) {
  if (!device.is_cuda()) return planned;
  const std::int64_t available = free_memory(device) + kBareContext;
  if (available < planned.peak()) {
    const auto leaner =
        Planner(setup, setup.outline, target_of(device)).fastest(available, planned.plan.cuts);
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
