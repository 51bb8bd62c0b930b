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

Chunking chunking_for(const Workload& workload, std::int64_t tokens, std::int64_t tile) {
  const Ample ample = workload.on_gpu ? kAmpleOnGpu : kAmpleOnCpu;
  // Logits take about as much as an MLP's activations for four times as many tokens.
  const std::int64_t chunk =
      std::clamp<std::int64_t>(tile / 4, kSmallestTile / 2, ample.loss_chunk);
  return {tokens, workload.most_examples, std::min(tile, tokens), std::min(chunk, tokens),
          workload.group > 1 ? kKeysForEachToken * tokens : 0};
}

// From the largest pieces to the smallest.
std::vector<Chunking> candidate_chunkings(const Workload& workload) {
  const std::int64_t ample = (workload.on_gpu ? kAmpleOnGpu : kAmpleOnCpu).tokens;
  std::vector<Chunking> candidates;
  for (std::int64_t wanted = ample; wanted >= kSmallestTile / 2; wanted /= 2) {
    const std::int64_t tokens = std::clamp(wanted, workload.longest_example, workload.most_tokens);
    for (std::int64_t tile = ample; tile >= kSmallestTile; tile /= 2) {
      const Chunking chunking = chunking_for(workload, tokens, tile);
      // A small batch gains most from larger loss chunks, since each reads the head's weights.
      const bool in_proportion = tile < 2 * std::max(tokens, 4 * kSmallestTile);
      if (in_proportion && std::ranges::count(candidates, chunking) == 0)
        candidates.push_back(chunking);
    }
  }
  return candidates;
}

// Estimates of time, as a share of what it takes to keep everything and use large pieces. They are
// an H100's. A slower card hides transfers and small products better, so it loses nothing by them.

// A shared prompt is computed again in each micro-batch that its group reaches into.
double cost_of_repeats(const Workload& workload, const Chunking& chunking) {
  const std::int64_t own = workload.longest_example - workload.shared_tokens;
  const std::int64_t together = std::min({(chunking.most_tokens - workload.shared_tokens) / own,
                                          chunking.most_examples, workload.group});
  const std::int64_t repeats = (workload.group - 1) / together;
  return static_cast<double>(repeats * workload.shared_tokens) /
         static_cast<double>(workload.shared_tokens + workload.group * own);
}

double cost_of_chunking(const Workload& workload, const Chunking& chunking) {
  // Each piece costs as much as this many more tokens in it would.
  const double each_batch = workload.quantized ? 350 : 100;
  constexpr double kEachTile = 100;
  constexpr double kEachChunk = 12;
  return each_batch / static_cast<double>(chunking.most_tokens) +
         kEachTile / static_cast<double>(chunking.tile) +
         kEachChunk / static_cast<double>(chunking.loss_chunk) +
         cost_of_repeats(workload, chunking);
}

double cost(const Workload& workload, const Plan& plan, std::int64_t host_bytes) {
  constexpr double kSelective = 0.24;
  constexpr double kRecomputing = 0.08;
  constexpr double kOffloading = 0.02;
  constexpr double kOperationsWhileAByteMoves = 13'000;
  const auto share = [&](std::int64_t layers) {
    return static_cast<double>(layers) / static_cast<double>(workload.layers);
  };
  const ActivationPolicy& policy = plan.policy;
  // The forward pass, a third of a step, waits for whatever the link can't move in its time.
  const double link_time =
      kOperationsWhileAByteMoves * static_cast<double>(host_bytes) /
      (2.0 * static_cast<double>(workload.layer_weights * plan.chunking.most_tokens));
  const double waiting = std::max(0.0, link_time - share(policy.offloaded)) / 3;
  return cost_of_chunking(workload, plan.chunking) + kSelective * share(policy.selective) +
         kRecomputing * share(policy.recomputed) + kOffloading * share(policy.offloaded) + waiting;
}

// Each of these ways gives up more memory as more layers follow it.
using Way = ActivationPolicy (*)(std::int64_t some, std::int64_t all);
constexpr std::array<Way, 4> kWays{
    [](std::int64_t some, std::int64_t /*all*/) { return ActivationPolicy{some, 0, 0}; },
    [](std::int64_t some, std::int64_t all) { return ActivationPolicy{all, some, 0}; },
    [](std::int64_t some, std::int64_t all) { return ActivationPolicy{all, 0, some}; },
    [](std::int64_t some, std::int64_t all) { return ActivationPolicy{all, all, some}; },
};

class Search {
 public:
  Search(const Workload& workload, Room room) : workload_(&workload), room_(std::move(room)) {}

  void consider(const Chunking& chunking) {
    for (const Way way : kWays) {
      const auto plan_with = [&](std::int64_t some) {
        return Plan{chunking, way(some, workload_->layers)};
      };
      if (best_ && cost(*workload_, plan_with(0), 0) >= best_cost_) continue;
      const auto overflows = [&](std::int64_t some) {
        const MemoryUse demand = workload_->measure(plan_with(some));
        return !fits(demand, [&](std::int64_t partition) {
          return peak_live_bytes(demand.scratch, partition);
        });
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
  bool fits(const MemoryUse& demand,
            const std::function<std::int64_t(std::int64_t partition)>& need) const {
    for (std::int64_t partition = 0; partition < std::ssize(room_.arenas); ++partition) {
      const std::int64_t arena =
          std::max(need(partition), room_.rollouts.empty() ? 0 : room_.rollouts[partition]);
      if (arena + demand.reference_bytes > room_.arenas[partition]) return false;
    }
    return true;
  }

  // Takes `plan` if it fits and is the best yet. Returns whether to stop following its way.
  bool settles(const Plan& plan) {
    MemoryUse demand = workload_->measure(plan);
    const double estimate = cost(*workload_, plan, demand.host_bytes);
    if (demand.host_bytes > room_.host || (best_ && estimate >= best_cost_)) return true;
    const Layout layout = lay_out(std::move(demand.scratch));
    if (!fits(demand, [&](std::int64_t partition) { return layout.size(partition); })) return false;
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
  for (const Chunking& chunking : candidate_chunkings(workload)) search.consider(chunking);
  return search.best();
}

std::optional<Plan> fastest_policy(const Workload& workload, const Room& room,
                                   const Chunking& chunking) {
  Search search(workload, room);
  search.consider(chunking);
  return search.best();
}

Plan leanest_plan(const Workload& workload, std::int64_t host) {
  Plan plan{candidate_chunkings(workload).back(),
            {workload.layers, workload.layers, workload.layers}};
  const std::int64_t all = workload.measure(plan).host_bytes;
  if (all > host)
    plan.policy.offloaded = (workload.layers - 1) * std::max<std::int64_t>(host, 0) / all;
  return plan;
}

}  // namespace ftune
