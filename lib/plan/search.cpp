#include "plan/search.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <ranges>
#include <span>
#include <utility>

#include "plan/cost.hpp"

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
  // A step of just over `ample` tokens would leave a second micro-batch too small to fill a GPU.
  if (workload.on_gpu && workload.usual_tokens > ample && workload.most_tokens <= ample + ample / 4)
    candidates.push_back(chunking_for(workload, workload.most_tokens, workload.most_tokens));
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

// Each of these ways gives up more memory as more layers follow it: the device's, or the host's.
struct Way {
  ActivationPolicy (*policy)(std::int64_t some, std::int64_t all);
  bool spares_host = false;
};
constexpr std::array<Way, 5> kWays{{
    {[](std::int64_t some, std::int64_t /*all*/) { return ActivationPolicy{some, 0, 0}; }},
    {[](std::int64_t some, std::int64_t all) { return ActivationPolicy{all, some, 0}; }},
    {[](std::int64_t some, std::int64_t all) { return ActivationPolicy{all, 0, some}; }},
    {[](std::int64_t some, std::int64_t all) { return ActivationPolicy{all, all, some}; }},
    {[](std::int64_t some, std::int64_t all) { return ActivationPolicy{all, some, all}; }, true},
}};

// Weights and state leave the device only for a clear gain: they take much of the host, and buses
// differ more than the estimates know.
constexpr double kGainForEmbedding = 0.02;
constexpr double kGainForMore = 0.1;

double gain_asked_of(const Placement& placement) {
  if (placement == Placement()) return 0;
  return placement == Placement{.embedding = true} ? kGainForEmbedding : kGainForMore;
}

std::vector<Relief> ladder_within(const Workload& workload, std::int64_t host) {
  if (!workload.ladder || host <= 0) return {};
  std::vector<Relief> ladder = workload.ladder();
  std::erase_if(ladder, [&](const Relief& relief) { return relief.host > host; });
  return ladder;
}

class Search {
 public:
  Search(const Workload& workload, Room room) : workload_(&workload), room_(std::move(room)) {}

  // A few rungs of the ladder are tried with every chunking, and then all that are near the best.
  std::optional<Plan> fastest(std::span<const Chunking> chunkings) {
    for (const Chunking& chunking : chunkings) consider(chunking, workload_->least);
    if (!can_win({chunkings.front()}, {.placement = {.embedding = true}})) return best_;
    const std::vector<Relief> ladder = ladder_within(*workload_, room_.host);
    if (ladder.empty()) return best_;

    constexpr std::int64_t kRungsTriedFirst = 4;
    const std::int64_t rungs = std::ssize(ladder);
    const std::int64_t stride = (rungs + kRungsTriedFirst - 1) / kRungsTriedFirst;
    for (const Chunking& chunking : chunkings) {
      for (std::int64_t i = lowest_rung(chunking, ladder); i < rungs; i += stride)
        consider(chunking, ladder[i]);
    }
    // Where little fits, it may lie between those rungs.
    const Chunking chunking = best_ ? best_->chunking : chunkings.back();
    const std::int64_t found =
        best_ ? std::ranges::find(ladder, best_->placement, &Relief::placement) - ladder.begin()
              : 0;
    const std::int64_t reach = best_ ? stride : rungs;
    for (std::int64_t i = 0; i < rungs && found < rungs; ++i) {
      if (std::abs(i - found) < reach) consider(chunking, ladder[i]);
    }
    return best_;
  }

 private:
  // What is kept of a recording, as many reliefs share one.
  struct Measured {
    std::vector<std::int64_t> alive;  // On each partition, as is the next.
    std::vector<std::int64_t> laid_out;
    std::int64_t host_bytes = 0;
    std::int64_t reference_bytes = 0;
  };

  Measured& measure(const Plan& plan) {
    const auto& [selective, recomputed, offloaded] = plan.policy;
    const auto [known, is_new] = measured_.try_emplace(
        {plan.chunking.most_tokens, plan.chunking.tile, plan.chunking.loss_chunk, selective,
         recomputed, offloaded, static_cast<std::int64_t>(plan.placement.head)});
    Measured& measured = known->second;
    if (!is_new) return measured;
    const MemoryUse demand = workload_->measure(plan);
    measured = {.host_bytes = demand.host_bytes, .reference_bytes = demand.reference_bytes};
    for (std::int64_t partition = 0; partition < std::ssize(room_.arenas); ++partition)
      measured.alive.push_back(peak_live_bytes(demand.scratch, partition));
    return measured;
  }

  bool fits(std::span<const std::int64_t> needs, std::int64_t references,
            const Relief& relief) const {
    if (room_.staging + relief.staging > room_.arenas.front() + relief.freed) return false;
    for (std::size_t i = 0; i < needs.size(); ++i) {
      const std::int64_t arena = std::max(needs[i], room_.rollouts.empty() ? 0 : room_.rollouts[i]);
      if (arena + references > room_.arenas[i] + (i == 0 ? relief.freed : 0)) return false;
    }
    return true;
  }

  bool overflows(const Plan& plan, const Relief& relief) {
    if (!fits({}, 0, relief)) return true;
    const Measured& measured = measure(plan);
    return !fits(measured.alive, measured.reference_bytes, relief);
  }

  bool overflows_host(const Plan& plan, const Relief& relief) {
    return measure(plan).host_bytes + relief.host > std::max<std::int64_t>(room_.host, 0);
  }

  double score(const Plan& plan, const Relief& relief, std::int64_t offloaded) const {
    return cost(*workload_, plan, relief, offloaded) + gain_asked_of(relief.placement);
  }

  bool can_win(const Plan& plan, const Relief& relief, std::int64_t offloaded = 0) const {
    return !best_ || score(plan, relief, offloaded) < best_score_;
  }

  // The first under which the leanest policy fits. None, if that is too slow already.
  std::int64_t lowest_rung(const Chunking& chunking, std::span<const Relief> ladder) {
    const std::int64_t all = workload_->layers;
    const auto will_do = [&](const Relief& relief) {
      const Plan leanest{chunking, {all, all, all}, {}, relief.placement};
      return can_win({chunking}, relief) && !overflows(leanest, relief);
    };
    return std::ranges::find_if(ladder, will_do) - ladder.begin();
  }

  void consider(const Chunking& chunking, const Relief& relief) {
    for (const Way& way : kWays) {
      const auto plan_with = [&](std::int64_t some) {
        return Plan{chunking, way.policy(some, workload_->layers), {}, relief.placement};
      };
      const auto is_promising = [&](std::int64_t some) { return can_win(plan_with(some), relief); };
      const auto is_short = [&](std::int64_t some) {
        const Plan plan = plan_with(some);
        return overflows(plan, relief) || (way.spares_host && overflows_host(plan, relief));
      };
      const auto counts = std::views::iota(std::int64_t{0}, workload_->layers + 1);
      if (!is_promising(0) || is_short(counts.back())) continue;
      // Halving always meets the same counts first, and those are mostly measured already.
      const auto goes_on = [&](std::int64_t some) { return is_promising(some) && is_short(some); };
      // Laying the tensors out is slower than adding them up, and can take a little more.
      std::int64_t some = goes_on(0) ? *std::ranges::partition_point(counts, goes_on) : 0;
      while (some <= counts.back() && is_promising(some) && !settles(plan_with(some), relief))
        ++some;
    }
  }

  // Takes `plan` if it fits and is the best yet. Returns whether to stop following its way.
  bool settles(const Plan& plan, const Relief& relief) {
    Measured& measured = measure(plan);
    if (overflows_host(plan, relief) || !can_win(plan, relief, measured.host_bytes)) return true;
    if (measured.laid_out.empty()) {
      measured.laid_out = lay_out(workload_->measure(plan).scratch).sizes;
      measured.laid_out.resize(room_.arenas.size());
    }
    if (!fits(measured.laid_out, measured.reference_bytes, relief)) return false;
    best_ = plan;
    best_score_ = score(plan, relief, measured.host_bytes);
    return true;
  }

  const Workload* workload_;
  Room room_;
  std::map<std::array<std::int64_t, 7>, Measured> measured_;
  std::optional<Plan> best_;
  double best_score_ = 0;
};

// As much is offloaded as the relief leaves room for.
Plan leanest_under(const Workload& workload, const Relief& relief, std::int64_t host) {
  const std::int64_t layers = workload.layers;
  Plan plan{candidate_chunkings(workload).back(), {layers, layers, layers}, {}, relief.placement};
  const std::int64_t left = std::max<std::int64_t>(host - relief.host, 0);
  if (const std::int64_t all = workload.measure(plan).host_bytes; all > left)
    plan.policy.offloaded = (layers - 1) * left / all;
  return plan;
}

}  // namespace

std::optional<Plan> fastest_plan(const Workload& workload, const Room& room) {
  return Search(workload, room).fastest(candidate_chunkings(workload));
}

std::optional<Plan> fastest_policy(const Workload& workload, const Room& room,
                                   const Chunking& chunking) {
  return Search(workload, room).fastest({&chunking, 1});
}

// A head on the host needs room in the arena, so the last rung without it may be the leanest.
Plan leanest_plan(const Workload& workload, std::int64_t host) {
  std::vector<Relief> reliefs{workload.least};
  const std::vector<Relief> ladder = ladder_within(workload, host);
  for (auto rung = ladder.begin(); rung != ladder.end(); ++rung) {
    if (rung + 1 == ladder.end() || rung[1].placement.head != rung->placement.head)
      reliefs.push_back(*rung);
  }
  if (reliefs.size() == 1) return leanest_under(workload, workload.least, host);
  std::map<std::int64_t, Plan> by_need;
  for (const Relief& relief : reliefs) {
    const Plan plan = leanest_under(workload, relief, host);
    by_need.emplace(peak_live_bytes(workload.measure(plan).scratch) - relief.freed, plan);
  }
  return by_need.begin()->second;
}

double extra_time(const Workload& workload, const Plan& plan, const Relief& relief,
                  std::int64_t offloaded) {
  const double unlimited = cost(workload, {candidate_chunkings(workload).front()}, {}, 0);
  return std::max(0.0, (1 + cost(workload, plan, relief, offloaded)) / (1 + unlimited) - 1);
}

}  // namespace ftune
