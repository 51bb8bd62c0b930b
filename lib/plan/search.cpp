#include "plan/search.hpp"

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

namespace ftune {
namespace {

// Beyond these, larger pieces take more memory and are no faster.
struct Ample {
  std::int64_t tokens;
  std::int64_t loss_chunk;
};
constexpr Ample kAmpleOnGpu{.tokens = 8192, .loss_chunk = 2048};
constexpr Ample kAmpleOnCpu{.tokens = 1024, .loss_chunk = 256};
constexpr std::int64_t kSmallestTile = 512;
// With shared prompts. One completion needs up to 2; only very short ones are held back by this.
constexpr std::int64_t kKeysForEachToken = 4;

Cuts cuts_for(const Workload& workload, std::int64_t tokens, std::int64_t tile) {
  const Ample ample = workload.on_gpu ? kAmpleOnGpu : kAmpleOnCpu;
  // Logits take about as much as an MLP's activations for four times as many tokens.
  const std::int64_t chunk =
      std::clamp<std::int64_t>(tile / 4, kSmallestTile / 2, ample.loss_chunk);
  return {tokens, workload.most_examples, std::min(tile, tokens), std::min(chunk, tokens),
          workload.group > 1 ? kKeysForEachToken * tokens : 0};
}

// From the largest pieces to the smallest.
std::vector<Cuts> candidate_cuts(const Workload& workload) {
  const std::int64_t ample = (workload.on_gpu ? kAmpleOnGpu : kAmpleOnCpu).tokens;
  std::vector<Cuts> candidates;
  for (std::int64_t wanted = ample; wanted >= kSmallestTile / 2; wanted /= 2) {
    const std::int64_t tokens = std::clamp(wanted, workload.longest_example, workload.most_tokens);
    for (std::int64_t tile = ample; tile >= kSmallestTile; tile /= 2) {
      const Cuts cuts = cuts_for(workload, tokens, tile);
      // A small batch gains most from larger loss chunks, since each reads the head's weights.
      const bool in_proportion = tile < 2 * std::max(tokens, 4 * kSmallestTile);
      if (in_proportion && std::ranges::count(candidates, cuts) == 0) candidates.push_back(cuts);
    }
  }
  return candidates;
}

// Estimates of time, as a share of what it takes to keep everything and use large pieces. They are
// an H100's. A slower card hides transfers and small products better, so it loses nothing by them.

// A shared prompt is computed again in each micro-batch that its group reaches into.
double cost_of_repeats(const Workload& workload, const Cuts& cuts) {
  const std::int64_t own = workload.longest_example - workload.shared_tokens;
  const std::int64_t together = std::min(
      {(cuts.most_tokens - workload.shared_tokens) / own, cuts.most_examples, workload.group});
  const std::int64_t repeats = (workload.group - 1) / together;
  return static_cast<double>(repeats * workload.shared_tokens) /
         static_cast<double>(workload.shared_tokens + workload.group * own);
}

double cost_of_cuts(const Workload& workload, const Cuts& cuts) {
  // Each piece costs as much as this many more tokens in it would.
  const double each_batch = workload.quantized ? 350 : 100;
  constexpr double kEachTile = 100;
  constexpr double kEachChunk = 12;
  return each_batch / static_cast<double>(cuts.most_tokens) +
         kEachTile / static_cast<double>(cuts.tile) +
         kEachChunk / static_cast<double>(cuts.loss_chunk) + cost_of_repeats(workload, cuts);
}

double cost(const Workload& workload, const Plan& plan, std::int64_t host_bytes) {
  constexpr double kTrimming = 0.24;
  constexpr double kRerunning = 0.08;
  constexpr double kOffloading = 0.02;
  constexpr double kOperationsWhileAByteMoves = 13'000;
  const auto share = [&](std::int64_t layers) {
    return static_cast<double>(layers) / static_cast<double>(workload.layers);
  };
  const Placement& placement = plan.placement;
  // The forward pass, a third of a step, waits for whatever the link can't move in its time.
  const double link_time =
      kOperationsWhileAByteMoves * static_cast<double>(host_bytes) /
      (2.0 * static_cast<double>(workload.layer_weights * plan.cuts.most_tokens));
  const double waiting = std::max(0.0, link_time - share(placement.offloaded)) / 3;
  return cost_of_cuts(workload, plan.cuts) + kTrimming * share(placement.trimmed) +
         kRerunning * share(placement.rerun) + kOffloading * share(placement.offloaded) + waiting;
}

// Each of these ways gives up more memory as more layers follow it.
using Way = Placement (*)(std::int64_t some, std::int64_t all);
constexpr std::array<Way, 4> kWays{
    [](std::int64_t some, std::int64_t /*all*/) { return Placement{some, 0, 0}; },
    [](std::int64_t some, std::int64_t all) { return Placement{all, some, 0}; },
    [](std::int64_t some, std::int64_t all) { return Placement{all, 0, some}; },
    [](std::int64_t some, std::int64_t all) { return Placement{all, all, some}; },
};

class Search {
 public:
  Search(const Workload& workload, Room room) : workload_(&workload), room_(std::move(room)) {}

  void consider(const Cuts& cuts) {
    for (const Way way : kWays) {
      const auto plan_with = [&](std::int64_t some) {
        return Plan{cuts, way(some, workload_->layers)};
      };
      if (best_ && cost(*workload_, plan_with(0), 0) >= best_cost_) continue;
      const auto overflows = [&](std::int64_t some) {
        const Demand demand = workload_->measure(plan_with(some));
        return !fits(demand, [&](std::int64_t site) { return most_alive(demand.scratch, site); });
      };
      const auto counts = std::views::iota(std::int64_t{0}, workload_->layers + 1);
      if (overflows(counts.back())) continue;
      // Laying the tensors out is slower than adding them up, and can take a little more.
      std::int64_t some = overflows(0) ? *std::ranges::partition_point(counts, overflows) : 0;
      while (some <= counts.back() && !settles(plan_with(some))) ++some;
    }
  }

  const std::optional<Plan>& best() const { return best_; }

 private:
  bool fits(const Demand& demand,
            const std::function<std::int64_t(std::int64_t site)>& need) const {
    for (std::int64_t site = 0; site < std::ssize(room_.arenas); ++site) {
      const std::int64_t arena =
          std::max(need(site), room_.rollouts.empty() ? 0 : room_.rollouts[site]);
      if (arena + demand.reference_bytes > room_.arenas[site]) return false;
    }
    return true;
  }

  // Takes `plan` if it fits and is the best yet. Returns whether to stop following its way.
  bool settles(const Plan& plan) {
    Demand demand = workload_->measure(plan);
    const double estimate = cost(*workload_, plan, demand.host_bytes);
    if (demand.host_bytes > room_.host || (best_ && estimate >= best_cost_)) return true;
    const Layout layout = lay_out(std::move(demand.scratch));
    if (!fits(demand, [&](std::int64_t site) { return layout.size(site); })) return false;
    best_ = plan;
    best_cost_ = estimate;
    return true;
  }

  const Workload* workload_;
  Room room_;
  std::optional<Plan> best_;
  double best_cost_ = 0;
};

}  // namespace

std::optional<Plan> fastest_plan(const Workload& workload, const Room& room) {
  Search search(workload, room);
  for (const Cuts& cuts : candidate_cuts(workload)) search.consider(cuts);
  return search.best();
}

std::optional<Plan> fastest_placement(const Workload& workload, const Room& room,
                                      const Cuts& cuts) {
  Search search(workload, room);
  search.consider(cuts);
  return search.best();
}

Plan leanest_plan(const Workload& workload, std::int64_t host) {
  Plan plan{candidate_cuts(workload).back(), {workload.layers, workload.layers, workload.layers}};
  const std::int64_t all = workload.measure(plan).host_bytes;
  if (all > host)
    plan.placement.offloaded = (workload.layers - 1) * std::max<std::int64_t>(host, 0) / all;
  return plan;
}

}  // namespace ftune
