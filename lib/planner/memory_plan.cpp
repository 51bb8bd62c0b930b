#include "planner/memory_plan.hpp"

#include <algorithm>
#include <ranges>
#include <vector>

#include <fmt/ranges.h>

#include "planner/planner.hpp"
#include "setup/devices.hpp"
#include "support/error.hpp"
#include "support/host.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"
#include "tensor/device.hpp"

namespace ftune {
namespace {

PartitionPlan tightest(const MemoryPlan& memory) {
  return *std::ranges::min_element(memory.partitions, {}, &PartitionPlan::spare);
}

bool can_fit(const Planner& planner) { return tightest(planner.leanest()).spare() >= 0; }

Arrangement arrangement_of(const MemoryPlan& memory) {
  Arrangement arrangement{.sharded = memory.sharded};
  for (const PartitionPlan& partition : memory.partitions)
    arrangement.targets.push_back(partition.target);
  return arrangement;
}

// Each of these is tried, so what is named does fit.
std::vector<std::string> changes_that_fit(const Setup& setup, const Arrangement& arrangement) {
  std::vector<std::string> changes;
  Planner planner(setup, arrangement);
  if (setup.recipe.distributed.ranks > 1 && !arrangement.sharded &&
      can_fit(Planner(setup, {arrangement.targets, /*sharded=*/true})))
    changes.emplace_back("distributed.strategy: shard");
  const auto too_long = [&](std::int64_t tokens) {
    planner.limit_length(tokens);
    return !can_fit(planner);
  };
  constexpr std::int64_t kLengthStep = 64;
  const auto steps = std::views::iota(std::int64_t{1}, planner.length_limit() / kLengthStep + 1);
  const auto fitting = std::ranges::partition_point(
                           steps, [&](std::int64_t n) { return !too_long(n * kLengthStep); }) -
                       steps.begin();
  const std::string length_key = setup.objective.rollouts
                                     ? fmt::format("{}.max_completion_length", setup.objective.name)
                                     : "model.max_seq_length";
  if (fitting > 0)
    changes.push_back(
        fmt::format("{}: {}", length_key, static_cast<std::int64_t>(fitting) * kLengthStep));

  ModelSource changed = setup.source;
  std::optional<ModelSource> teacher = setup.teacher;
  std::vector<std::string> words;
  const auto try_with = [&](const std::string& word) {
    words.push_back(word);
    const Model meta_model =
        make_meta_model(changed, setup.meta_model.embedding.value.scalar_type(), Purpose::training,
                        {.expert_ranks = expert_ranks(setup.recipe)});
    if (!can_fit(Planner(setup, changed, meta_model, teacher, arrangement))) return false;
    changes.push_back(fmt::format("{}", fmt::join(words, " and ")));
    return true;
  };
  if (teacher && !teacher->four_bit() && !teacher->mxfp4) {
    teacher->quantize = true;
    teacher->fp8 = false;
    if (try_with(fmt::format("{}.teacher_quantization: nf4", setup.objective.name))) return changes;
  }
  if (!changed.lora) {
    changed.lora.emplace();
    if (try_with("a lora section")) return changes;
  }
  if (!changed.four_bit() && !changed.mxfp4) {
    changed.quantize = true;
    changed.fp8 = false;
    try_with("model.quantization: nf4");
  }
  return changes;
}

// "the GPU", or "cuda:1" if it is one of several.
std::string holder(const Setup& setup, const Target& target, bool several) {
  if (several) return target.device.str();
  return fmt::format("{} {}",
                     setup.recipe.distributed.ranks > 1 ? "each rank's share of the" : "the",
                     target.gpu() ? "GPU" : "host");
}

[[noreturn]] void refuse(const Setup& setup, const std::vector<Planner>& planners) {
  const auto spare = [](const Planner& planner) { return tightest(planner.leanest()).spare(); };
  const Planner& planner = *std::ranges::max_element(planners, {}, spare);
  const MemoryPlan leanest = planner.leanest();
  const PartitionPlan partition = tightest(leanest);
  const std::vector<std::string> changes = changes_that_fit(setup, arrangement_of(leanest));
  const std::string last_resort =
      partition.runtime >= partition.budget
          ? fmt::format("No model would fit, as the libraries alone take {}",
                        human_bytes(partition.runtime))
          : "Choose a smaller model";
  throw InputError(
      "{} needs at least {}, of which {} for weights{} and {} for gradients and the optimizer, "
      "with "
      "examples of up to {} tokens, but {} {}, which is {} too little. {}",
      leanest.is_split() ? fmt::format("split over {} devices, the part on {}",
                                       leanest.partitions.size(), partition.target.device.str())
                         : "this",
      human_bytes(partition.peak()), human_bytes(partition.weights),
      setup.teacher ? fmt::format(", {} for the teacher", human_bytes(partition.teacher)) : "",
      human_bytes(partition.training_state), human_count(planner.longest()),
      setup.recipe.memory.budget == partition.budget
          ? "memory.budget is"
          : holder(setup, partition.target, leanest.is_split()) + " has",
      human_bytes(partition.budget), human_bytes(-partition.spare()),
      changes.empty() ? last_resort
                      : fmt::format("It would fit with {}", fmt::join(changes, "; or with ")));
}

MemoryPlan claim_memory(const Setup& setup, MemoryPlan planned) {
  // The plan counts these, and they have been taken already.
  constexpr std::int64_t kBareContext = 520 * kMebibyte;
  const std::int64_t own = kBareContext + nccl_bytes(setup.recipe);
  std::vector<std::int64_t> available;
  std::optional<PartitionPlan> lacking;  // With what is free for its budget.
  for (const PartitionPlan& partition : planned.partitions) {
    std::int64_t& bytes = available.emplace_back(partition.budget);
    if (!partition.target.gpu()) continue;
    const at::Device gpu = partition.target.device;
    const std::int64_t sharers = std::ranges::count(
        planned.partitions, gpu, [](const PartitionPlan& other) { return other.target.device; });
    bytes = std::min(bytes, free_memory(gpu) / sharers + own);
    if (bytes < partition.peak()) lacking.emplace(partition).budget = bytes;
    limit_memory(gpu, sharers * (partition.budget - kContext));
  }
  if (!lacking) return planned;

  const std::string shortage =
      fmt::format("only {} of {} is free", human_bytes(lacking->budget),
                  planned.is_split() ? lacking->target.device.str() : "the GPU");
  const auto leaner =
      Planner(setup, arrangement_of(planned)).fastest(planned.plan.chunking, available);
  if (!leaner) {
    throw Error(
        "{}, and this run needs {}. Close the programs that use it, or set memory.budget to plan "
        "for less",
        shortage, human_bytes(lacking->peak()));
  }
  log::warn("{}, so: {}. The results stay the same", shortage,
            describe(leaner->plan, setup.meta_model.layers()));
  return *leaner;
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

}  // namespace

Parallelism MemoryPlan::parallelism(const World& world) const {
  Parallelism whole{.world = world, .sharded = sharded, .expert_ranks = expert_ranks};
  for (const PartitionPlan& partition : partitions)
    whole.partitions.push_back({partition.target.device, partition.layers});
  return whole;
}

Parallelism MemoryPlan::teacher_parallelism(const World& world) const {
  Parallelism whole{.world = world, .sharded = sharded};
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
  const std::vector<Planner> planners = planners_for(setup, targets);
  for (const Planner& planner : planners) {
    if (chunking && planner.allows(*chunking)) {
      if (auto plan = planner.fastest(chunking)) return *plan;
    }
    if (auto plan = planner.fastest()) return *plan;
  }
  refuse(setup, planners);
}

MemoryPlan settle_memory(const Setup& setup, const at::TensorOptions& opened, const World& world,
                         const std::optional<Chunking>& chunking) {
  const std::vector<Target> targets = targets_of(opened, setup.recipe, world);
  MemoryPlan memory;
  world.together([&] { memory = claim_memory(setup, plan_memory(setup, targets, chunking)); });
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
  if (selective == 0) return text + "; all activations are kept";
  text += fmt::format("; of {} layers", layers);
  if (selective > recomputed)
    text += fmt::format(", {} recompute their projections", selective - recomputed);
  if (recomputed > 0) text += fmt::format(", {} recompute everything", recomputed);
  if (offloaded > 0)
    text += fmt::format(", {} offload to the host", std::min(offloaded, layers - 1));
  return text;
}

}  // namespace ftune
