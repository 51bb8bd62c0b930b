#include "stages/ranks.hpp"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <string>

#include "stages/commands.hpp"
#include "stages/sites.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"
#include "tensor/device.hpp"

namespace ftune {
namespace {

bool names_one_gpu(const Recipe& recipe) { return recipe.device.starts_with("cuda:"); }

std::string device_of(const Recipe& recipe, const Seat& seat) {
  if (recipe.device == "cpu" || names_one_gpu(recipe) || !has_gpu()) return recipe.device;
  if (gpu_count() >= seat.local_ranks) return fmt::format("cuda:{}", seat.local_rank);
  // With --gpus-per-task, Slurm shows each rank only its own.
  if (gpu_count() == 1 && std::getenv("SLURM_GPUS_PER_TASK") != nullptr) return "cuda:0";
  throw InputError(
      "there are {} ranks on this host, but {}. Start fewer, as with --distributed.ranks auto",
      seat.local_ranks, count_of(gpu_count(), "GPU"));
}

// NCCL refuses two ranks of one host on a GPU, so each passes for a host of its own.
void let_ranks_share_gpu(const Seat& seat) {
  setenv("NCCL_HOSTID", fmt::format("ftune-rank-{}", seat.rank).c_str(), /*replace=*/1);
  setenv("NCCL_IB_DISABLE", "1", /*replace=*/0);
}

}  // namespace

void leave_log_to_first_rank() {
  if (const auto launch = find_launch(); launch && launch->seat.rank > 0) log::quieten();
}

at::TensorOptions start_ranks(Job& job, const Recipe& recipe) {
  job.grow(recipe.distributed.ranks);
  const Seat seat = job.team().seat();
  share_cores(seat.local_ranks);
  at::TensorOptions options;
  job.team().together([&] {
    options = seat.ranks == 1 ? open_devices(recipe)
                              : open_device(device_of(recipe, seat), recipe.model.precision);
  });
  const auto kinds =
      job.team().gather(fmt::format("{} in {}", options.device().is_cuda() ? "a GPU" : "the CPU",
                                    type_name(options.dtype().toScalarType())));
  job.team().on_leader([&] {
    const auto odd = std::ranges::adjacent_find(kinds, std::not_equal_to());
    if (odd == kinds.end()) return;
    throw InputError("rank 0 would run on {}, but rank {} on {}. Set device and model.precision",
                     *odd, odd - kinds.begin() + 1, odd[1]);
  });

  if (names_one_gpu(recipe) && seat.local_ranks > 1) let_ranks_share_gpu(seat);
  constexpr double kTwoWeeks = 14 * 24 * 60;
  const std::chrono::duration<double, std::ratio<60>> timeout(
      std::min(recipe.dist_env.timeout_minutes, kTwoWeeks));
  job.connect(options.device(), std::chrono::ceil<std::chrono::milliseconds>(timeout),
              expert_ranks(recipe));
  return options;
}

bool shares_device(const Recipe& recipe, at::Device device) {
  return !device.is_cuda() || names_one_gpu(recipe);
}

std::unique_ptr<const Setup> set_up(const Team& team, const std::function<Setup()>& make) {
  std::unique_ptr<const Setup> setup;
  team.on_leader([&] { setup = std::make_unique<Setup>(make()); });
  team.together([&] {
    if (!setup) setup = std::make_unique<Setup>(make());
  });
  // Hosts may each have their own copy of the data.
  if (team.size() == 1) return setup;
  const auto prints = team.gather(setup->data.train.fingerprint());
  team.together([&] {
    if (prints[team.rank()] != prints.front())
      throw InputError("its training examples differ from rank 0's. Give all hosts the same files");
  });
  return setup;
}

}  // namespace ftune
