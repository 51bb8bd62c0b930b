// Where this process stands among those of one run.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace ftune {

struct RankInfo {
  std::int64_t rank = 0;
  std::int64_t ranks = 1;
  std::int64_t local_rank = 0;  // Among those on its host.
  std::int64_t local_ranks = 1;

  bool one_host() const { return local_ranks == ranks; }
};

// What torchrun, srun or mpirun says in the environment.
struct Launch {
  RankInfo rank_info;
  std::string address;  // Of rank 0's host, where the ranks meet,
  std::uint16_t port = 0;
  bool serves_rendezvous = false;  // and whether the launcher listens there itself.
  std::string attempt;             // Sets a restarted job apart from the one before.
};

// Nothing without a launcher. Throws InputError if its variables are incomplete or don't agree.
std::optional<Launch> find_launch();

// How many GPUs this process could use. It leaves CUDA untouched, so the process can still fork.
std::int64_t count_gpus();

}  // namespace ftune
