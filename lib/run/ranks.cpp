#include "run/ranks.hpp"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <string>

#include "setup/devices.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"
#include "tensor/device.hpp"

namespace ftune {
namespace {

std::string device_of(const Recipe& recipe, const RankInfo& rank_info) {
  if (recipe.device == "cpu" || names_one_gpu(recipe) || !has_gpu()) return recipe.device;
  if (gpu_count() >= rank_info.local_ranks) return fmt::format("cuda:{}", rank_info.local_rank);
  // With --gpus-per-task, Slurm shows each rank only its own.
  if (gpu_count() == 1 && std::getenv("SLURM_GPUS_PER_TASK") != nullptr) return "cuda:0";
  throw InputError(
      "there are {} ranks on this host, but {}. Start fewer, as with --distributed.ranks auto",
      rank_info.local_ranks, count_of(gpu_count(), "GPU"));
}

// NCCL refuses two ranks of one host on a GPU, so each passes for a host of its own.
void let_ranks_share_gpu(const RankInfo& rank_info) {
  setenv("NCCL_HOSTID", fmt::format("ftune-rank-{}", rank_info.rank).c_str(), /*replace=*/1);
  setenv("NCCL_IB_DISABLE", "1", /*replace=*/0);
}

}  // namespace

at::TensorOptions start_ranks(Job& job, const Recipe& recipe) {
  job.grow(recipe.distributed.ranks);
  const RankInfo rank_info = job.world().rank_info();
  share_cores(rank_info.local_ranks);
  at::TensorOptions options;
  job.world().together([&] {
    options = rank_info.ranks == 1
                  ? open_devices(recipe)
                  : open_device(device_of(recipe, rank_info), recipe.model.precision);
  });
  const auto kinds = job.world().all_gather(
      fmt::format("{} in {}", options.device().is_cuda() ? "a GPU" : "the CPU",
                  type_name(options.dtype().toScalarType())));
  job.world().on_leader([&] {
    const auto odd = std::ranges::adjacent_find(kinds, std::not_equal_to());
    if (odd == kinds.end()) return;
    throw InputError("rank 0 would run on {}, but rank {} on {}. Set device and model.precision",
                     *odd, odd - kinds.begin() + 1, odd[1]);
  });

  if (names_one_gpu(recipe) && rank_info.local_ranks > 1) let_ranks_share_gpu(rank_info);
  constexpr double kTwoWeeks = 14 * 24 * 60;
  const std::chrono::duration<double, std::ratio<60>> timeout(
      std::min(recipe.dist_env.timeout_minutes, kTwoWeeks));
  job.connect(options.device(), std::chrono::ceil<std::chrono::milliseconds>(timeout),
              expert_ranks(recipe));
  return options;
}

std::unique_ptr<const Setup> set_up(const World& world, const std::function<Setup()>& make) {
  std::unique_ptr<const Setup> setup;
  world.on_leader([&] { setup = std::make_unique<Setup>(make()); });
  world.together([&] {
    if (!setup) setup = std::make_unique<Setup>(make());
  });
  // Hosts may each have their own copy of the data.
  if (world.size() == 1) return setup;
  const auto prints = world.all_gather(setup->data.train.fingerprint());
  world.together([&] {
    if (prints[world.rank()] != prints.front())
      throw InputError("its training examples differ from rank 0's. Give all hosts the same files");
  });
  return setup;
}

}  // namespace ftune
