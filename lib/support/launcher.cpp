#include "support/launcher.hpp"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <string_view>

#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "support/error.hpp"

namespace ftune {
namespace {

constexpr std::int64_t kMostRanks = 1 << 16;

std::string text(const char* name, const char* otherwise = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : otherwise;
}

std::int64_t number(const char* name, std::int64_t least, std::int64_t most,
                    const char* otherwise = "") {
  const std::string given = text(name, otherwise);
  const char* last = given.data() + given.size();
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(given.data(), last, value);
  if (error != std::errc() || end != last || value < least || value > most) {
    throw InputError("the environment's {} is \"{}\"; expected a number from {} to {}", name, given,
                     least, most);
  }
  return value;
}

struct Names {
  const char* rank;
  const char* ranks;
  const char* local_rank;
  const char* local_ranks;
};

RankInfo read_rank_info(const Names& names) {
  const std::int64_t ranks = number(names.ranks, 1, kMostRanks);
  return {.rank = number(names.rank, 0, ranks - 1),
          .ranks = ranks,
          .local_rank = number(names.local_rank, 0, ranks - 1, "0"),
          .local_ranks = number(names.local_ranks, 1, ranks, "1")};
}

// The innermost launcher comes first: srun often starts torchrun. One task of srun or mpirun is no
// launch, so that it can start ranks of its own.
std::optional<RankInfo> find_rank_info() {
  const auto several = [](const char* name) { return text(name, "1") != "1"; };
  if (!text("WORLD_SIZE").empty() && !text("RANK").empty())
    return read_rank_info({"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"});
  if (several("OMPI_COMM_WORLD_SIZE")) {
    return read_rank_info({"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                           "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"});
  }
  if (several("PMI_SIZE") && !text("MPI_LOCALNRANKS").empty())
    return read_rank_info({"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"});
  if (!several("SLURM_STEP_NUM_TASKS")) return std::nullopt;
  RankInfo rank_info =
      read_rank_info({"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""});
  const std::int64_t hosts = number("SLURM_STEP_NUM_NODES", 1, rank_info.ranks);
  rank_info.local_ranks = (rank_info.ranks + hosts - 1) / hosts;
  return rank_info;
}

int ask_driver_for_gpus() {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (driver == nullptr) return 0;
  const auto start = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"));
  const auto count = reinterpret_cast<int (*)(int*)>(dlsym(driver, "cuDeviceGetCount"));
  int gpus = 0;
  return start != nullptr && count != nullptr && start(0) == 0 && count(&gpus) == 0 ? gpus : 0;
}

}  // namespace

std::optional<Launch> find_launch() {
  const std::optional<RankInfo> rank_info = find_rank_info();
  if (!rank_info) return std::nullopt;
  Launch launch{.rank_info = *rank_info,
                .address = text("MASTER_ADDR"),
                .port = static_cast<std::uint16_t>(number("MASTER_PORT", 1, 65535, "29500")),
                .serves_rendezvous = text("TORCHELASTIC_USE_AGENT_STORE") == "True",
                .attempt = text("TORCHELASTIC_RESTART_COUNT", "0")};
  if (launch.address.empty() && (!rank_info->one_host() || launch.serves_rendezvous)) {
    throw InputError(
        "this is rank {} of {} on several hosts, but MASTER_ADDR isn't set. Set it to the name of "
        "rank 0's host",
        rank_info->rank, rank_info->ranks);
  }
  return launch;
}

std::int64_t count_gpus() {
  const pid_t child = fork();
  if (child == 0) _exit(std::min(ask_driver_for_gpus(), 255));
  int status = 0;
  return child > 0 && waitpid(child, &status, 0) == child && WIFEXITED(status) ? WEXITSTATUS(status)
                                                                               : 0;
}

}  // namespace ftune
