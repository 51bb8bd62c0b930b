#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "parallel/channel.hpp"
#include "parallel/failure.hpp"

namespace ftune {

// Some of a run's ranks, and the channel between their devices.
struct Circle {
  Seat seat;
  Channel channel;
};

// The ranks of a run. All must make the same calls in the same order; for one rank they cost
// nothing. Waits on the host have no time limit, since it is the lifelines that tell of a death.
class Team {
 public:
  struct Channels {
    Channel hosts;
    Channel aside;
    Channel devices;
    Channel experts;
    Channel twins;
  };

  Team() = default;
  // Without channels, it is only good for planning.
  explicit Team(Seat seat, Channels channels = {}) : seat_(seat), channels_(std::move(channels)) {}

  const Seat& seat() const { return seat_; }
  std::int64_t rank() const { return seat_.rank; }
  std::int64_t size() const { return seat_.ranks; }
  bool leads() const { return seat_.rank == 0; }
  // "rank 3 on node7". Empty for rank 0, whose log it is.
  std::string name() const;

  // The same ranks, for one other thread to use meanwhile.
  Team aside() const { return Team(seat_, {.hosts = channels_.aside}); }

  // Runs `part`, then `always`, and waits for all ranks. If any `part` threw, all throw that.
  void together(const std::function<void()>& part, const std::function<void()>& always = {}) const;
  // The same, with work for rank 0 alone.
  void on_leader(const std::function<void()>& work) const;
  std::string from_leader(const std::function<std::string()>& work) const;

  void wait_for_all() const { largest(0); }

  // Whether all ranks are known to have thrown this at the same point, and so can go on.
  bool in_step_after(const std::exception& failure) const {
    return size() == 1 || dynamic_cast<const Shared*>(&failure) != nullptr;
  }

  // By rank.
  std::vector<std::string> gather(std::string_view own) const;
  std::int64_t largest(std::int64_t own) const;
  bool any(bool own) const { return largest(own ? 1 : 0) != 0; }
  // Every rank's rows, one after another on the host. Only rank 0 gets any.
  Tensor rows_to_leader(const Tensor& own) const;

  // For tensors on the run's device, within dist_env.timeout_minutes.
  const Channel& devices() const { return channels_.devices; }
  void sum(const Tensor& tensor) const;

  Circle everyone() const { return {seat_, channels_.devices}; }
  // When experts are spread over groups of `size` neighbouring ranks: this rank's group, and the
  // ranks that have its experts in all groups.
  Circle expert_group(std::int64_t size) const;
  Circle twins(std::int64_t size) const;

 private:
  std::vector<std::int64_t> gather_numbers(std::int64_t own) const;

  Seat seat_;
  Channels channels_;
};

}  // namespace ftune
