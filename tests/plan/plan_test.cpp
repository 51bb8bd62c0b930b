#include "plan/plan.hpp"

#include <catch2/catch_test_macros.hpp>

#include "plan/balance.hpp"
#include "plan/search.hpp"
#include "support/random.hpp"

namespace ftune {
namespace {

// Ten layers, which keep 10, 3 or 1 bytes for each token, and one MLP that needs 8.
Workload toy(std::int64_t longest) {
  const auto measure = [](const Plan& plan) {
    const auto [selective, recomputed, offloaded] = plan.policy;
    MemoryUse demand{{{8 * plan.chunking.tile, 11}}};
    for (int layer = 0; layer < 10; ++layer) {
      const std::int64_t kept = (layer < recomputed  ? 1
                                 : layer < selective ? 3
                                                     : 10) *
                                plan.chunking.most_tokens;
      demand.scratch.push_back({layer < offloaded ? 0 : kept, 11});
      if (layer < offloaded) demand.host_bytes += kept;
    }
    return demand;
  };
  return {.measure = measure,
          .layers = 10,
          .layer_weights = 1'000'000,
          .on_gpu = true,
          .longest_example = longest,
          .most_examples = 16,
          .most_tokens = 16 * longest};
}

// Each layer's weights take `bytes`, and two buffers take as much again. The layers are as slow as
// the bus is for 100,000 bytes each.
Workload streaming_toy(std::int64_t bytes) {
  Workload workload = toy(8192);
  workload.layer_weights = 1'220'000;
  workload.ladder = [=] {
    std::vector<Relief> ladder;
    for (std::int64_t layers = 3; layers <= 10; ++layers) {
      ladder.push_back({.placement = {.layers = layers},
                        .freed = (layers - 2) * bytes,
                        .host = layers * bytes,
                        .streamed = layers * bytes});
    }
    return ladder;
  };
  return workload;
}

}  // namespace

TEST_CASE("with room to spare, everything is kept, in pieces no larger than helps") {
  const Plan plan = fastest_plan(toy(2048), {{1 << 30}}).value();
  CHECK(plan.chunking == Chunking{8192, 16, 8192, 2048});
  CHECK(plan.policy == ActivationPolicy{});
  CHECK(fastest_plan(toy(20'000), {{1 << 30}})->chunking.most_tokens == 20'000);
  CHECK(fastest_plan(toy(10), {{1 << 30}})->chunking.most_tokens == 160);
}

TEST_CASE("a step just over the largest piece stays whole, if there is room") {
  Workload workload = toy(520);
  workload.usual_tokens = workload.most_tokens;
  CHECK(fastest_plan(workload, {{1 << 30}})->chunking == Chunking{8320, 16, 8320, 2048});
  CHECK(fastest_plan(workload, {{108 * 8192}})->chunking.most_tokens == 8192);
  workload.usual_tokens = 4000;
  CHECK(fastest_plan(workload, {{1 << 30}})->chunking.most_tokens == 8192);
}

TEST_CASE("smaller micro-batches come before recomputing, which goes only as far as it must") {
  const Plan smaller = fastest_plan(toy(2048), {{108 * 2048}}).value();
  CHECK(smaller.chunking.most_tokens == 2048);
  CHECK(smaller.policy == ActivationPolicy{});
  CHECK(fastest_policy(toy(2048), {{87 * 2048}}, smaller.chunking)->policy ==
        ActivationPolicy{3, 0, 0});
}

TEST_CASE("offloading needs room on the host, and the leanest plan is the last that fits") {
  const Workload workload = toy(8192);
  CHECK_FALSE(fastest_plan(workload, {{9 * 8192}, 0}));
  CHECK(fastest_plan(workload, {{9 * 8192}, 1 << 30})->policy.offloaded > 0);
  const std::int64_t least = peak_live_bytes(workload.measure(leanest_plan(workload, 0)).scratch);
  CHECK(fastest_plan(workload, {{least}, 0}));
  CHECK_FALSE(fastest_plan(workload, {{least - 1}, 0}));
}

TEST_CASE("on a small host, only as many layers recompute everything as it takes to offload") {
  Workload workload = toy(8192);
  workload.layer_weights = 1'000'000'000;
  const Chunking chunking{8192, 16, 8192, 2048};
  CHECK(fastest_policy(workload, {{8 * 8192}, 30 * 8192}, chunking)->policy ==
        ActivationPolicy{10, 0, 10});
  CHECK(fastest_policy(workload, {{8 * 8192}, 24 * 8192}, chunking)->policy ==
        ActivationPolicy{10, 3, 10});
}

TEST_CASE("weights are streamed only for a clear gain, and no more of them than helps") {
  constexpr std::int64_t kHost = 1 << 30;
  const Workload hidden = streaming_toy(81'920);
  CHECK(fastest_plan(hidden, {{108 * 8192}, kHost})->placement.layers == 0);
  CHECK(fastest_plan(hidden, {{100 * 8192}, kHost})->placement.layers == 0);
  const Plan streamed = fastest_plan(hidden, {{48 * 8192}, kHost}).value();
  CHECK(streamed.placement.layers == 8);
  CHECK(streamed.policy == ActivationPolicy{});

  // Where the bus can't keep up, recomputing is quicker.
  const Workload exposed = streaming_toy(8'192'000);
  CHECK(fastest_plan(exposed, {{48 * 8192}, kHost})->placement.layers == 0);
  CHECK(fastest_plan(exposed, {{-8'192'000}, kHost})->placement.layers == 4);
}

TEST_CASE("whenever the leanest plan fits the device and the host, the search finds one") {
  const Workload workload = streaming_toy(81'920);
  for (std::int64_t host = 0; host < 1'000'000; host += 30'011) {
    const Plan leanest = leanest_plan(workload, host);
    const std::int64_t layers = leanest.placement.layers;
    const MemoryUse use = workload.measure(leanest);
    CHECK(use.host_bytes + layers * 81'920 <= host);
    const std::int64_t freed = std::max<std::int64_t>(layers - 2, 0) * 81'920;
    CHECK(fastest_plan(workload, {{peak_live_bytes(use.scratch) - freed}, host}));
  }
}

TEST_CASE("streamed layers are spread evenly") {
  std::vector<std::int64_t> streamed;
  for (std::int64_t layer = 0; layer < 12; ++layer) {
    if (Placement{.layers = 4}.streams(layer, 12)) streamed.push_back(layer);
  }
  CHECK(streamed == std::vector<std::int64_t>{2, 5, 8, 11});
}

TEST_CASE("tensors that are alive together never overlap") {
  std::vector<Lifetime> lifetimes;
  for (std::int64_t i = 0; i < 300; ++i) {
    const auto draw = [&](std::uint64_t seed, int bound) {
      return 1 + static_cast<std::int64_t>(RandomKey(seed).bits(i) % bound);
    };
    lifetimes.push_back({draw(1, 1000), std::min<std::int64_t>(300, i + draw(2, 40))});
  }
  const Layout layout = lay_out(lifetimes);
  for (std::int64_t i = 0; i < 300; ++i) {
    REQUIRE(layout.offsets[i] + lifetimes[i].bytes <= layout.size(0));
    for (std::int64_t j = i + 1; j < lifetimes[i].end; ++j) {
      REQUIRE((layout.offsets[i] + lifetimes[i].bytes <= layout.offsets[j] ||
               layout.offsets[j] + lifetimes[j].bytes <= layout.offsets[i]));
    }
  }
  CHECK(peak_live_bytes({{5, 2}, {7, 3}, {6, 3}}) == 13);
}

TEST_CASE("each site has a layout of its own") {
  const std::vector<Lifetime> lifetimes{{5, 4, 0}, {7, 3, 2}, {6, 4, 0}, {4, 4, 2}};
  const Layout layout = lay_out(lifetimes);
  CHECK(layout.sizes == std::vector<std::int64_t>{11, 0, 7});
  CHECK(layout.size(3) == 0);
  CHECK(peak_live_bytes(lifetimes, 2) == 7);
}

TEST_CASE("layers are dealt by the room that each device has") {
  using Counts = std::vector<std::int64_t>;
  const Counts even(12, 10);
  CHECK(partition_layers(even, Counts{100, 100}) == Counts{6, 6});
  CHECK(partition_layers(even, Counts{50, 100, 150}) == Counts{2, 4, 6});
  CHECK(partition_layers(even, Counts{-5, 200}) == Counts{0, 12});
  CHECK(partition_layers(even, Counts{1}) == Counts{12});
  CHECK(partition_layers(even, Counts{79, 50}) == Counts{7, 5});  // The only way that fits.
  CHECK(partition_layers(Counts{30, 10, 10, 10}, Counts{40, 40}) == Counts{1, 3});
}

TEST_CASE("examples are cut in order, by tokens and by count") {
  const std::vector<std::int64_t> lengths{6, 4, 1, 10, 1, 1, 1, 1};
  CHECK(cut(lengths, {.most_tokens = 10, .most_examples = 3}) ==
        std::vector<MicroBatch>{{0, 2}, {2, 1}, {3, 1}, {4, 3}, {7, 1}});
}

TEST_CASE("a shared prompt counts once in tokens, and for each completion in keys") {
  const std::vector<SharedLength> lengths{{0, 10, 2}, {0, 10, 2}, {0, 10, 2}, {1, 5, 4}};
  const auto cut_at = [&](std::int64_t tokens, std::int64_t keys) {
    return cut_shared(lengths, {.most_tokens = tokens, .most_examples = 8, .most_keys = keys});
  };
  CHECK(cut_at(25, 60) == std::vector<MicroBatch>{{0, 4}});
  CHECK(cut_at(24, 60) == std::vector<MicroBatch>{{0, 3}, {3, 1}});
  CHECK(cut_at(25, 45) == std::vector<MicroBatch>{{0, 2}, {2, 2}});
  CHECK(cut_at(14, 60) == std::vector<MicroBatch>{{0, 2}, {2, 1}, {3, 1}});
}

TEST_CASE("examples are dealt out by cost, and a rank may get none") {
  using Items = std::vector<std::int64_t>;
  const std::vector<double> costs{1, 2, 9, 3, 3};
  CHECK(balance_over_ranks(costs, {}) == Items{0, 1, 2, 3, 4});
  CHECK(balance_over_ranks(costs, {.rank = 0, .ranks = 2}) == Items{2});
  CHECK(balance_over_ranks(costs, {.rank = 1, .ranks = 2}) == Items{0, 1, 3, 4});
  CHECK(balance_over_ranks(costs, {.rank = 5, .ranks = 6}).empty());
}

TEST_CASE("runs of neighbours cover all items once, in the order of the ranks") {
  const std::vector<double> costs{1, 2, 9, 3, 3};
  CHECK(balance_in_order(costs, {.rank = 0, .ranks = 2}) == MicroBatch{0, 3});
  for (std::int64_t ranks = 1; ranks < 9; ++ranks) {
    std::int64_t next = 0;
    for (std::int64_t rank = 0; rank < ranks; ++rank) {
      const MicroBatch run = balance_in_order(costs, {rank, ranks});
      CHECK(run.first == next);
      next += run.count;
    }
    CHECK(next == 5);
  }
}

}  // namespace ftune
