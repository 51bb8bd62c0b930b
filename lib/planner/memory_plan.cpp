#include "planner/memory_plan.hpp"

#include <algorithm>
#include <vector>

#include <fmt/ranges.h>

#include "checkpoint/save_buffer.hpp"
#include "planner/planner.hpp"
#include "planner/refusal.hpp"
#include "setup/devices.hpp"
#include "support/error.hpp"
#include "support/host.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"
#include "tensor/device.hpp"

namespace ftune {
namespace {

std::int64_t sharers_of(at::Device gpu, const MemoryPlan& memory) {
  return std::ranges::count(memory.partitions, gpu,
                            [](const PartitionPlan& other) { return other.target.device; });
}

// Without the buffer for saves.
std::int64_t pinned_bytes(const MemoryPlan& memory) {
  const std::int64_t kept = memory.partitions.front().target.gpu() ? memory.kept_tokens : 0;
  return memory.host_weights + memory.host_state + memory.offloaded + kept;
}

void enforce_budgets(const MemoryPlan& memory) {
  const std::int64_t not_for_tensors =
      kContext + (pinned_bytes(memory) + memory.save_buffer) / kPinnedPerPageTableByte;
  for (const PartitionPlan& partition : memory.partitions) {
    const at::Device device = partition.target.device;
    if (device.is_cuda())
      limit_memory(device, sharers_of(device, memory) * (partition.budget - not_for_tensors));
  }
}

MemoryPlan claim_memory(const Setup& setup, MemoryPlan planned, const World& world) {
  // The plan counts these, and they have been taken already.
  constexpr std::int64_t kBareContext = 520 * kMebibyte;
  const std::int64_t own = kBareContext + nccl_bytes(setup.recipe);
  std::vector<std::int64_t> available;
  std::optional<PartitionPlan> lacking;  // With what is free for its budget.
  for (const PartitionPlan& partition : planned.partitions) {
    std::int64_t& bytes = available.emplace_back(partition.budget);
    if (!partition.target.gpu()) continue;
    const at::Device gpu = partition.target.device;
    bytes = std::min(bytes, free_memory(gpu) / sharers_of(gpu, planned) + own);
    if (bytes < partition.peak()) lacking.emplace(partition).budget = bytes;
  }
  // Pinned memory can't be swapped out, so the kernel would kill a process to find it. Past its
  // assured part, the buffer for saves takes only what is free.
  const std::int64_t for_saves = planned.partitions.front().target.gpu()
                                     ? std::min(planned.save_buffer, SaveBuffer::kAssuredBytes)
                                     : 0;
  const std::int64_t pinned = pinned_bytes(planned) + for_saves;
  const std::int64_t free_on_host = free_host_memory() / world.rank_info().local_ranks;
  if (!lacking && pinned <= free_on_host) return planned;

  const auto leaner = Planner(setup, arrangement_of(planned))
                          .fastest({planned.plan.chunking, available, free_on_host - for_saves});
  const bool lacks_host = leaner && pinned_bytes(*leaner) + for_saves > free_on_host;
  if (lacks_host) lacking.reset();
  const std::string shortage =
      lacking ? fmt::format("only {} of {} is free", human_bytes(lacking->budget),
                            planned.is_split() ? lacking->target.device.str() : "the GPU")
              : fmt::format("only {} of the host's memory is free", human_bytes(free_on_host));
  if (!leaner || lacks_host) {
    throw Error(
        "{}, and this run needs {}. Close the programs that use it, or set memory.{} to plan for "
        "less",
        shortage, human_bytes(lacking ? lacking->peak() : pinned),
        lacking ? "budget" : "host_budget");
  }
  log::warn("{}, so: {}. The results stay the same", shortage,
            describe(leaner->plan, setup.meta_model.layers()));
  return *leaner;
}

std::string describe_placement(const Placement& placement, std::int64_t layers) {
  std::vector<std::string> parts;
  const auto add_state = [&](std::string_view what, std::int64_t units) {
    if (units > layers) parts.emplace_back(what);
    if (units > 0 && units <= layers)
      parts.push_back(fmt::format("{} of {}", what, count_of(units, "layer")));
  };
  if (placement.embedding) parts.emplace_back("the embedding");
  if (placement.head) parts.emplace_back("the head");
  if (placement.layers > 0) parts.push_back(count_of(placement.layers, "streamed layer"));
  if (placement.teacher_layers > 0)
    parts.push_back(count_of(placement.teacher_layers, "streamed layer") + " of the teacher");
  add_state("the optimizer's state", placement.optimizer);
  add_state("the gradients", placement.gradients);
  return parts.empty() ? "" : fmt::format("; on the host: {}", fmt::join(parts, ", "));
}

// In the order of preference.
std::vector<Planner> planners_for(const Setup& setup, const std::vector<Target>& targets) {
  const DistributedRecipe& distributed = setup.recipe.distributed;
  const bool can_split = targets.size() > 1;
  const bool can_shard = distributed.ranks > 1 && distributed.strategy != Strategy::replicate;
  const bool must_spread = (can_split && distributed.strategy == Strategy::split_layers) ||
                           (can_shard && distributed.strategy == Strategy::shard) ||
                           expert_ranks(setup.recipe) > 1;
  std::vector<Planner> planners;
  if (!must_spread) planners.emplace_back(setup, Arrangement{{targets.front()}});
  if (can_split || can_shard) planners.emplace_back(setup, Arrangement{targets, can_shard});
  return planners;
}

std::optional<MemoryPlan> best_of(const std::vector<Planner>& planners,
                                  const std::optional<Chunking>& chunking) {
  const auto plan_with = [&](const Planner& planner, bool resident) -> std::optional<MemoryPlan> {
    if (chunking && !planner.allows(*chunking)) return std::nullopt;
    return planner.fastest({.chunking = chunking, .resident = resident});
  };
  if (planners.size() > 1) {
    for (const Planner& planner : planners) {
      if (auto plan = plan_with(planner, /*resident=*/true)) return plan;
    }
  }
  std::optional<MemoryPlan> best;
  for (const Planner& planner : planners) {
    const auto plan = plan_with(planner, /*resident=*/false);
    if (plan && (!best || plan->extra_time < best->extra_time)) best = plan;
  }
  return best;
}

}  // namespace

Parallelism MemoryPlan::parallelism(const World& world) const {
  Parallelism whole{.world = world, .sharded = sharded, .expert_ranks = expert_ranks};
  std::int64_t layers = 0;
  for (const PartitionPlan& partition : partitions) {
    whole.partitions.push_back({partition.target.device, partition.layers});
    layers += partition.layers;
  }
  whole.placement = plan.placement;
  whole.state_offload = {first_units(plan.placement.optimizer, layers),
                         first_units(plan.placement.gradients, layers)};
  return whole;
}

std::int64_t MemoryPlan::host_peak() const {
  std::int64_t bytes = host_weights + host_state;
  if (host_runtime > 0)
    bytes += host_runtime + for_pictures() + std::max(offloaded + save_buffer, host_staging);
  for (const PartitionPlan& partition : partitions) {
    if (!partition.target.gpu()) bytes += partition.peak();
  }
  return bytes;
}

Parallelism MemoryPlan::teacher_parallelism(const World& world) const {
  Parallelism whole{.world = world, .sharded = sharded, .placement = plan.placement.of_teacher()};
  for (const PartitionPlan& partition : partitions)
    whole.partitions.push_back({partition.target.device, partition.teacher_layers});
  return whole;
}

std::vector<Target> targets_of(const at::TensorOptions& opened, const Recipe& recipe,
                               const World& world) {
  const std::int64_t neighbours = world.rank_info().local_ranks;
  const auto least = [&](std::int64_t own) { return -world.largest(-own); };
  const std::vector<at::Device> devices = usable_devices(recipe, opened);
  std::vector<Target> targets;
  for (const at::Device device : devices) {
    const std::int64_t sharers =
        std::ranges::count(devices, device) * (shares_device(recipe, device) ? neighbours : 1);
    targets.push_back(
        {device, least(total_memory(device) / sharers), least(host_memory() / neighbours)});
  }
  return targets;
}

MemoryPlan plan_memory(const Setup& setup, const std::vector<Target>& targets,
                       const std::optional<Chunking>& chunking) {
  const Target& largest = *std::ranges::max_element(targets, {}, &Target::memory);
  if (const auto budget = setup.recipe.memory.budget; budget && *budget > largest.memory) {
    throw InputError("memory.budget is {}, but {} has only {}. Lower it, or use auto",
                     human_bytes(*budget), holder(setup, largest, targets.size() > 1),
                     human_bytes(largest.memory));
  }
  if (setup.recipe.distributed.strategy == Strategy::split_layers && targets.size() == 1)
    log::warn("distributed.strategy: split_layers has no effect, since there is one device");
  if (const auto budget = setup.recipe.memory.host_budget;
      budget && targets.front().gpu() && *budget > targets.front().host) {
    log::warn("memory.host_budget is {}, but the host has only {} for each rank, so that counts",
              human_bytes(*budget), human_bytes(targets.front().host));
  }
  const std::vector<Planner> planners = planners_for(setup, targets);
  std::optional<MemoryPlan> best = best_of(planners, chunking);
  if (!best && chunking) best = best_of(planners, std::nullopt);
  if (!best) refuse(setup, planners);
  return *best;
}

MemoryPlan settle_memory(const Setup& setup, const at::TensorOptions& opened, const World& world,
                         const std::optional<Chunking>& chunking) {
  const std::vector<Target> targets = targets_of(opened, setup.recipe, world);
  MemoryPlan memory;
  world.together(
      [&] { memory = claim_memory(setup, plan_memory(setup, targets, chunking), world); });
  enforce_budgets(memory);
  return memory;
}

std::string describe_strategy(const Setup& setup, const MemoryPlan& memory) {
  if (memory.is_split()) {
    std::vector<std::string> parts;
    parts.reserve(memory.partitions.size());
    for (const PartitionPlan& partition : memory.partitions)
      parts.push_back(fmt::format("{} on {}", partition.layers, partition.target.device.str()));
    return fmt::format("split_layers, {}", fmt::join(parts, " and "));
  }
  const std::int64_t ranks = setup.recipe.distributed.ranks;
  if (ranks == 1) return "none";
  return fmt::format(
      "{} over {} ranks{}", memory.sharded ? "shard" : "replicate", ranks,
      memory.expert_ranks > 1 ? fmt::format(", experts over {}", memory.expert_ranks) : "");
}

std::string describe(const Plan& plan, std::int64_t layers) {
  const auto& [selective, recomputed, offloaded] = plan.policy;
  std::string text =
      fmt::format("up to {} tokens at a time", human_count(plan.chunking.most_tokens));
  if (plan.chunking.tile < plan.chunking.most_tokens)
    text += fmt::format(", {} in an MLP", human_count(plan.chunking.tile));
  text += selective == 0 ? "; all activations are kept" : fmt::format("; of {} layers", layers);
  if (selective > recomputed)
    text += fmt::format(", {} recompute their projections", selective - recomputed);
  if (recomputed > 0) text += fmt::format(", {} recompute everything", recomputed);
  if (offloaded > 0)
    text += fmt::format(", {} offload to the host", std::min(offloaded, layers - 1));
  return text + describe_placement(plan.placement, layers);
}

}  // namespace ftune
