// The processes of a run, from their start to their end.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "parallel/lifelines.hpp"
#include "parallel/team.hpp"

namespace ftune {

class Job {
 public:
  // Joins the launcher's ranks, if there is a launcher, and runs `work` on each. When it throws on
  // one, all end: see parallel/lifelines.hpp.
  static void run(const std::function<void(Job&)>& work);

  const Team& team() const { return team_; }

  // Without a launcher, forks until there are `ranks`, which all return from here. So it must come
  // before any thread and any use of CUDA.
  void grow(std::int64_t ranks);

  // Gives the team its channels between devices, for experts that are spread over `expert_ranks`.
  void connect(at::Device device, std::chrono::milliseconds timeout, std::int64_t expert_ranks);

 private:
  Job() = default;
  void join(Launch launch);
  std::vector<Lifelines::Line> admit_others(const Launch& launch);
  std::vector<Lifelines::Line> call_leader(const Launch& launch);
  void open_host_channels();
  Channel open(const std::string& name, Seat seat, at::Device device,
               std::chrono::milliseconds timeout) const;
  std::array<Channel, 3> device_channels() const {
    return {channels_.devices, channels_.experts, channels_.twins};
  }
  void fail(const std::exception& failure);

  Team team_;
  Team::Channels channels_;
  std::optional<Meeting> meeting_;
  std::optional<Lifelines> lifelines_;
  std::string address_;  // By which the others reach this rank.
};

}  // namespace ftune
