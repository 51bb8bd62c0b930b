#include "parallel/job.hpp"

#include <array>
#include <thread>
#include <utility>

#include <sys/socket.h>
#include <unistd.h>

#include "parallel/socket.hpp"
#include "support/error.hpp"
#include "support/files.hpp"
#include "support/log.hpp"

namespace ftune {
namespace {

using namespace std::chrono_literals;

constexpr auto kNoTimeLimit = 20 * 24h;  // About the most milliseconds that an int holds.

bool is_loopback(const std::string& address) {
  return address.starts_with("127.") || address == "::1";
}

}  // namespace

void Job::run(const std::function<void(Job&)>& work) {
  Job job;
  try {
    if (const auto launch = find_launch(); launch && launch->rank_info.ranks > 1) job.join(*launch);
    work(job);
    job.world_.barrier();
    for (const Communicator& communicator : job.device_communicators()) communicator.close();
  } catch (const std::exception& failure) {
    job.fail(failure);
    throw;
  }
  if (job.failure_detector_) job.failure_detector_->part();
}

// A rank that only suffers from another's failure leaves it time to tell its own.
void Job::fail(const std::exception& failure) {
  if (!failure_detector_) return;
  if (dynamic_cast<const LostContact*>(&failure) != nullptr) std::this_thread::sleep_for(2s);
  if (dynamic_cast<const Shared*>(&failure) != nullptr && !world_.leads())
    std::this_thread::sleep_for(1min);
  failure_detector_->fail(pack_failure(failure, world_.name()));
  for (const Communicator& communicator : device_communicators()) communicator.abort();
}

void Job::join(Launch launch) {
  world_ = World(launch.rank_info);
  if (launch.rank_info.one_host() && !launch.serves_rendezvous) launch.address = socket::kLoopback;
  const bool serves = world_.leads() && !launch.serves_rendezvous;
  rendezvous_.emplace(launch, serves ? socket::listen(launch.address, launch.port) : Descriptor());
  if (launch.rank_info.one_host()) launch.address = socket::kLoopback;
  failure_detector_.emplace(world_.leads(),
                            world_.leads() ? admit_others(launch) : call_leader(launch));
  open_host_communicators();
}

// A host's own name often leads to loopback, so its address is taken from a caller from elsewhere.
std::vector<FailureDetector::Line> Job::admit_others(const Launch& launch) {
  const Descriptor listener = socket::listen(launch.address, 0);
  rendezvous_.value().set("lifeline", std::to_string(socket::port_of(listener)));
  std::vector<FailureDetector::Line> lines;
  while (std::ssize(lines) + 1 < world_.size()) {
    Descriptor line = socket::accept(listener, kPatienceAtStart.count());
    if (address_.empty() || is_loopback(address_)) address_ = socket::address_of(line);
    std::string name = socket::receive(line);
    if (name.starts_with("rank ")) lines.push_back({std::move(line), std::move(name)});
  }
  rendezvous_.value().set("address", address_);
  return lines;
}

std::vector<FailureDetector::Line> Job::call_leader(const Launch& launch) {
  const auto port = static_cast<std::uint16_t>(std::stoi(rendezvous_.value().get("lifeline")));
  std::vector<FailureDetector::Line> lines;
  lines.push_back({socket::connect(launch.address, port), "rank 0"});
  socket::send(lines.front().socket, world_.name());
  address_ = socket::address_of(lines.front().socket);
  if (is_loopback(address_)) address_ = rendezvous_.value().get("address");
  return lines;
}

void Job::grow(std::int64_t ranks) {
  if (ranks == 1 || failure_detector_) return;
  Descriptor listener = socket::listen(socket::kLoopback, 0);
  Launch launch{{0, ranks, 0, ranks}, socket::kLoopback, socket::port_of(listener)};
  std::vector<FailureDetector::Line> lines;
  for (std::int64_t rank = 1; rank < ranks; ++rank) {
    std::array ends{-1, -1};
    const bool paired = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0;
    Descriptor leaders(ends[0]);
    Descriptor own(ends[1]);
    const pid_t child = paired ? fork() : -1;
    if (child < 0) throw Error("can't start rank {}: {}", rank, last_system_error());
    if (child > 0) {
      lines.push_back({std::move(leaders), fmt::format("rank {}", rank), child});
      continue;
    }
    log::quieten();
    launch.rank_info.rank = launch.rank_info.local_rank = rank;
    listener = Descriptor();
    lines.clear();
    lines.push_back({std::move(own), "rank 0"});
    break;
  }
  world_ = World(launch.rank_info);
  address_ = socket::kLoopback;
  failure_detector_.emplace(world_.leads(), std::move(lines));
  rendezvous_.emplace(launch, std::move(listener));
  open_host_communicators();
}

Communicator Job::open(const std::string& name, RankInfo rank_info, at::Device device,
                       std::chrono::milliseconds timeout) const {
  return {rendezvous_.value(), {name, rank_info, device, address_, timeout}};
}

void Job::open_host_communicators() {
  communicators_.hosts = open("hosts", world_.rank_info(), at::kCPU, kNoTimeLimit);
  communicators_.aside = open("aside", world_.rank_info(), at::kCPU, kNoTimeLimit);
  world_ = World(world_.rank_info(), communicators_);
}

void Job::connect(at::Device device, std::chrono::milliseconds timeout, std::int64_t expert_ranks) {
  if (world_.size() == 1) return;
  world_.barrier();
  communicators_.devices = open("devices", world_.rank_info(), device, timeout);
  if (expert_ranks > 1) {
    const RankInfo in_group = world_.expert_group(expert_ranks).rank_info;
    const RankInfo among_replicas = world_.expert_replicas(expert_ranks).rank_info;
    communicators_.experts =
        open(fmt::format("experts {}", among_replicas.rank), in_group, device, timeout);
    if (among_replicas.ranks > 1)
      communicators_.expert_replicas =
          open(fmt::format("expert replicas {}", in_group.rank), among_replicas, device, timeout);
  }
  world_ = World(world_.rank_info(), communicators_);
}

}  // namespace ftune
