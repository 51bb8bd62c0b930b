#include "stages/memory_plan.hpp"

#include <algorithm>
#include <ranges>
#include <vector>

#include <fmt/ranges.h>

#include "stages/planner.hpp"
#include "stages/ranks.hpp"
#include "stages/sites.hpp"
#include "support/error.hpp"
#include "support/host.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"
#include "tensor/device.hpp"

namespace ftune {
namespace {

SitePlan tightest(const MemoryPlan& memory) {
  return *std::ranges::min_element(memory.sites, {}, &SitePlan::spare);
}

bool can_fit(const Planner& planner) { return tightest(planner.leanest()).spare() >= 0; }

Arrangement arrangement_of(const MemoryPlan& memory) {
  Arrangement arrangement{.sharded = memory.sharded};
  for (const SitePlan& site : memory.sites) arrangement.targets.push_back(site.target);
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
  if (fitting > 0)
    changes.push_back(fmt::format(
        "{}: {}", setup.recipe.grpo ? "grpo.max_completion_length" : "model.max_seq_length",
        static_cast<std::int64_t>(fitting) * kLengthStep));

  ModelSource changed = setup.source;
  std::vector<std::string> words;
  const auto try_with = [&](const std::string& word) {
    words.push_back(word);
    const Model outline =
        outline_model(changed, setup.outline.embedding.value.scalar_type(), Purpose::training,
                      {.expert_ranks = expert_ranks(setup.recipe)});
    if (!can_fit(Planner(setup, changed, outline, arrangement))) return false;
    changes.push_back(fmt::format("{}", fmt::join(words, " and ")));
    return true;
  };
  if (!changed.lora) {
    changed.lora.emplace();
    if (try_with("a lora section")) return changes;
  }
  if (!changed.four_bit()) {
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
  const SitePlan site = tightest(leanest);
  const std::vector<std::string> changes = changes_that_fit(setup, arrangement_of(leanest));
  const std::string last_resort =
      site.runtime >= site.budget
          ? fmt::format("No model would fit, as the libraries alone take {}",
                        human_bytes(site.runtime))
          : "Choose a smaller model";
  throw InputError(
      "{} needs at least {}, of which {} for weights and {} for gradients and the optimizer, with "
      "examples of up to {} tokens, but {} {}, which is {} too little. {}",
      leanest.is_split() ? fmt::format("split over {} devices, the part on {}",
                                       leanest.sites.size(), site.target.device.str())
                         : "this",
      human_bytes(site.peak()), human_bytes(site.weights), human_bytes(site.training_state),
      human_count(planner.longest()),
      setup.recipe.memory.budget == site.budget
          ? "memory.budget is"
          : holder(setup, site.target, leanest.is_split()) + " has",
      human_bytes(site.budget), human_bytes(-site.spare()),
      changes.empty() ? last_resort
                      : fmt::format("It would fit with {}", fmt::join(changes, "; or with ")));
}

MemoryPlan claim_memory(const Setup& setup, MemoryPlan planned) {
  // The plan counts these, and they have been taken already.
  constexpr std::int64_t kBareContext = 520 * kMebibyte;
  const std::int64_t own = kBareContext + nccl_bytes(setup.recipe);
  std::vector<std::int64_t> available;
  std::optional<SitePlan> lacking;  // With what is free for its budget.
  for (const SitePlan& site : planned.sites) {
    std::int64_t& bytes = available.emplace_back(site.budget);
    if (!site.target.gpu()) continue;
    const at::Device gpu = site.target.device;
    const std::int64_t sharers = std::ranges::count(
        planned.sites, gpu, [](const SitePlan& other) { return other.target.device; });
    bytes = std::min(bytes, free_memory(gpu) / sharers + own);
    if (bytes < site.peak()) lacking.emplace(site).budget = bytes;
    limit_memory(gpu, sharers * (site.budget - kContext));
  }
  if (!lacking) return planned;

  const std::string shortage =
      fmt::format("only {} of {} is free", human_bytes(lacking->budget),
                  planned.is_split() ? lacking->target.device.str() : "the GPU");
  const auto leaner = Planner(setup, arrangement_of(planned)).fastest(planned.plan.cuts, available);
  if (!leaner) {
    throw Error(
        "{}, and this run needs {}. Close the programs that use it, or set memory.budget to plan "
        "for less",
        shortage, human_bytes(lacking->peak()));
  }
  log::warn("{}, so: {}. The results stay the same", shortage,
            describe(leaner->plan, setup.outline.layers()));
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

Spread MemoryPlan::spread(const Team& team) const {
  Spread whole{.team = team, .sharded = sharded, .expert_ranks = expert_ranks};
  for (const SitePlan& site : sites) whole.sites.push_back({site.target.device, site.layers});
  return whole;
}

std::vector<Target> targets_of(const at::TensorOptions& opened, const Recipe& recipe,
                               const Team& team) {
  const std::int64_t neighbours = team.seat().local_ranks;
  const auto least = [&](std::int64_t own) { return -team.largest(-own); };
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
                       const std::optional<Cuts>& cuts) {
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
    if (cuts && planner.allows(*cuts)) {
      if (auto plan = planner.fastest(cuts)) return *plan;
    }
    if (auto plan = planner.fastest()) return *plan;
  }
  refuse(setup, planners);
}

MemoryPlan settle_memory(const Setup& setup, const at::TensorOptions& opened, const Team& team,
                         const std::optional<Cuts>& cuts) {
  const std::vector<Target> targets = targets_of(opened, setup.recipe, team);
  MemoryPlan memory;
  team.together([&] { memory = claim_memory(setup, plan_memory(setup, targets, cuts)); });
  return memory;
}

std::string describe_strategy(const Setup& setup, const MemoryPlan& memory) {
  if (memory.is_split()) {
    std::vector<std::string> parts;
    parts.reserve(memory.sites.size());
    for (const SitePlan& site : memory.sites)
      parts.push_back(fmt::format("{} on {}", site.layers, site.target.device.str()));
    return fmt::format("split_layers, {}", fmt::join(parts, " and "));
  }
  const std::int64_t ranks = setup.recipe.distributed.ranks;
  if (ranks == 1) return "none";
  return fmt::format(
      "{} over {} ranks{}", memory.sharded ? "shard" : "replicate", ranks,
      memory.expert_ranks > 1 ? fmt::format(", experts over {}", memory.expert_ranks) : "");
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
