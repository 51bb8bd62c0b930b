// The processes of a run, from their start and rendezvous to their end.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "parallel/failure_detector.hpp"
#include "parallel/world.hpp"

namespace ftune {

class Job {
 public:
  // Joins the launcher's ranks, if there is a launcher, and runs `work` on each. When it throws on
  // one, all end: see parallel/failure_detector.hpp.
  static void run(const std::function<void(Job&)>& work);

  const World& world() const { return world_; }

  // Without a launcher, forks until there are `ranks`, which all return from here. So it must come
  // before any thread and any use of CUDA.
  void grow(std::int64_t ranks);

  // Gives the world its communicators between devices, with experts spread over `expert_ranks`.
  void connect(at::Device device, std::chrono::milliseconds timeout, std::int64_t expert_ranks);

 private:
  Job() = default;
  void join(Launch launch);
  std::vector<FailureDetector::Line> admit_others(const Launch& launch);
  std::vector<FailureDetector::Line> call_leader(const Launch& launch);
  void open_host_communicators();
  Communicator open(const std::string& name, RankInfo rank_info, at::Device device,
                    std::chrono::milliseconds timeout) const;
  std::array<Communicator, 3> device_communicators() const {
    return {communicators_.devices, communicators_.experts, communicators_.expert_replicas};
  }
  void fail(const std::exception& failure);

  World world_;
  World::Communicators communicators_;
  std::optional<Rendezvous> rendezvous_;
  std::optional<FailureDetector> failure_detector_;
  std::string address_;  // By which the others reach this rank.
};

}  // namespace ftune
