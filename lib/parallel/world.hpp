#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "parallel/communicator.hpp"
#include "parallel/failure.hpp"

namespace ftune {

// Some of a run's ranks, and the communicator between their devices.
struct ProcessGroup {
  RankInfo rank_info;
  Communicator communicator;
};

// The ranks of a run. All must make the same calls in the same order; for one rank they cost
// nothing. Waits on the host have no time limit, since the failure detector reports a death.
class World {
 public:
  struct Communicators {
    Communicator hosts;
    Communicator aside;
    Communicator devices;
    Communicator experts;
    Communicator expert_replicas;
  };

  World() = default;
  // Without communicators, it is only good for planning.
  explicit World(RankInfo rank_info, Communicators communicators = {})
      : rank_info_(rank_info), communicators_(std::move(communicators)) {}

  const RankInfo& rank_info() const { return rank_info_; }
  std::int64_t rank() const { return rank_info_.rank; }
  std::int64_t size() const { return rank_info_.ranks; }
  bool leads() const { return rank_info_.rank == 0; }
  // "rank 3 on node7". Empty for rank 0, whose log it is.
  std::string name() const;

  // The same ranks, for one other thread to use meanwhile.
  World aside() const { return World(rank_info_, {.hosts = communicators_.aside}); }

  // Runs `part`, then `always`, and waits for all ranks. If any `part` threw, all throw that.
  void together(const std::function<void()>& part, const std::function<void()>& always = {}) const;
  // The same, with work for rank 0 alone.
  void on_leader(const std::function<void()>& work) const;
  std::string from_leader(const std::function<std::string()>& work) const;

  void barrier() const { largest(0); }

  // Whether all ranks are known to have thrown this at the same point, and so can go on.
  bool in_step_after(const std::exception& failure) const {
    return size() == 1 || dynamic_cast<const Shared*>(&failure) != nullptr;
  }

  // By rank.
  std::vector<std::string> all_gather(std::string_view own) const;
  std::int64_t largest(std::int64_t own) const;
  bool any(bool own) const { return largest(own ? 1 : 0) != 0; }
  // Every rank's rows, one after another on the host. Only rank 0 gets any.
  Tensor rows_to_leader(const Tensor& own) const;

  // For tensors on the run's device, within dist_env.timeout_minutes.
  const Communicator& devices() const { return communicators_.devices; }
  void all_reduce(const Tensor& tensor) const;

  ProcessGroup everyone() const { return {rank_info_, communicators_.devices}; }
  // For expert parallel groups of `size` neighbouring ranks: this rank's group, and the ranks that
  // have its experts in all groups.
  ProcessGroup expert_group(std::int64_t size) const;
  ProcessGroup expert_replicas(std::int64_t size) const;

 private:
  std::vector<std::int64_t> gather_numbers(std::int64_t own) const;

  RankInfo rank_info_;
  Communicators communicators_;
};

}  // namespace ftune
