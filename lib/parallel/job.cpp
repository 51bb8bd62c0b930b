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
    if (const auto launch = find_launch(); launch && launch->seat.ranks > 1) job.join(*launch);
    work(job);
    job.team_.wait_for_all();
    for (const Channel& channel : job.device_channels()) channel.close();
  } catch (const std::exception& failure) {
    job.fail(failure);
    throw;
  }
  if (job.lifelines_) job.lifelines_->part();
}

// A rank that only suffers from another's failure leaves it time to tell its own.
void Job::fail(const std::exception& failure) {
  if (!lifelines_) return;
  if (dynamic_cast<const LostContact*>(&failure) != nullptr) std::this_thread::sleep_for(2s);
  if (dynamic_cast<const Shared*>(&failure) != nullptr && !team_.leads())
    std::this_thread::sleep_for(1min);
  lifelines_->fail(pack_failure(failure, team_.name()));
  for (const Channel& channel : device_channels()) channel.abort();
}

void Job::join(Launch launch) {
  team_ = Team(launch.seat);
  if (launch.seat.one_host() && !launch.serves_meeting) launch.address = socket::kLoopback;
  const bool serves = team_.leads() && !launch.serves_meeting;
  meeting_.emplace(launch, serves ? socket::listen(launch.address, launch.port) : Descriptor());
  if (launch.seat.one_host()) launch.address = socket::kLoopback;
  lifelines_.emplace(team_.leads(), team_.leads() ? admit_others(launch) : call_leader(launch));
  open_host_channels();
}

// A host's own name often leads to loopback, so its address is taken from a caller from elsewhere.
std::vector<Lifelines::Line> Job::admit_others(const Launch& launch) {
  const Descriptor listener = socket::listen(launch.address, 0);
  meeting_.value().set("lifeline", std::to_string(socket::port_of(listener)));
  std::vector<Lifelines::Line> lines;
  while (std::ssize(lines) + 1 < team_.size()) {
    Descriptor line = socket::accept(listener, kPatienceAtStart.count());
    if (address_.empty() || is_loopback(address_)) address_ = socket::address_of(line);
    std::string name = socket::receive(line);
    if (name.starts_with("rank ")) lines.push_back({std::move(line), std::move(name)});
  }
  meeting_.value().set("address", address_);
  return lines;
}

std::vector<Lifelines::Line> Job::call_leader(const Launch& launch) {
  const auto port = static_cast<std::uint16_t>(std::stoi(meeting_.value().get("lifeline")));
  std::vector<Lifelines::Line> lines;
  lines.push_back({socket::connect(launch.address, port), "rank 0"});
  socket::send(lines.front().socket, team_.name());
  address_ = socket::address_of(lines.front().socket);
  if (is_loopback(address_)) address_ = meeting_.value().get("address");
  return lines;
}

void Job::grow(std::int64_t ranks) {
  if (ranks == 1 || lifelines_) return;
  Descriptor listener = socket::listen(socket::kLoopback, 0);
  Launch launch{{0, ranks, 0, ranks}, socket::kLoopback, socket::port_of(listener)};
  std::vector<Lifelines::Line> lines;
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
    launch.seat.rank = launch.seat.local_rank = rank;
    listener = Descriptor();
    lines.clear();
    lines.push_back({std::move(own), "rank 0"});
    break;
  }
  team_ = Team(launch.seat);
  address_ = socket::kLoopback;
  lifelines_.emplace(team_.leads(), std::move(lines));
  meeting_.emplace(launch, std::move(listener));
  open_host_channels();
}

Channel Job::open(const std::string& name, Seat seat, at::Device device,
                  std::chrono::milliseconds timeout) const {
  return {meeting_.value(), {name, seat, device, address_, timeout}};
}

void Job::open_host_channels() {
  channels_.hosts = open("hosts", team_.seat(), at::kCPU, kNoTimeLimit);
  channels_.aside = open("aside", team_.seat(), at::kCPU, kNoTimeLimit);
  team_ = Team(team_.seat(), channels_);
}

void Job::connect(at::Device device, std::chrono::milliseconds timeout, std::int64_t expert_ranks) {
  if (team_.size() == 1) return;
  team_.wait_for_all();
  channels_.devices = open("devices", team_.seat(), device, timeout);
  if (expert_ranks > 1) {
    const Seat in_group = team_.expert_group(expert_ranks).seat;
    const Seat in_twins = team_.twins(expert_ranks).seat;
    channels_.experts = open(fmt::format("experts {}", in_twins.rank), in_group, device, timeout);
    if (in_twins.ranks > 1)
      channels_.twins = open(fmt::format("twins {}", in_group.rank), in_twins, device, timeout);
  }
  team_ = Team(team_.seat(), channels_);
}

}  // namespace ftune
