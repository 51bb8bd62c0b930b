#include "parallel/world.hpp"

#include <algorithm>
#include <array>
#include <climits>

#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <fmt/format.h>
#include <unistd.h>

namespace ftune {
namespace {

template <typename Numbers>
Tensor over(Numbers& numbers, at::ScalarType type) {
  return at::from_blob(numbers.data(), {std::ssize(numbers)}, type);
}

// A process group counts as lying on one host only if the whole run does.
RankInfo rank_within(const RankInfo& run, std::int64_t rank, std::int64_t ranks) {
  return run.one_host() ? RankInfo{rank, ranks, rank, ranks} : RankInfo{rank, ranks, 0, 1};
}

}  // namespace

ProcessGroup World::expert_group(std::int64_t size) const {
  return {rank_within(rank_info_, rank() % size, size), communicators_.experts};
}

ProcessGroup World::expert_replicas(std::int64_t size) const {
  return {rank_within(rank_info_, rank() / size, rank_info_.ranks / size),
          communicators_.expert_replicas};
}

std::string World::name() const {
  if (leads()) return "";
  if (rank_info_.one_host()) return fmt::format("rank {}", rank());
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), HOST_NAME_MAX);
  return fmt::format("rank {} on {}", rank(), host.data());
}

void World::together(const std::function<void()>& part, const std::function<void()>& always) const {
  std::string own;
  try {
    part();
  } catch (const LostContact&) {
    throw;
  } catch (const std::exception& failure) {
    if (size() == 1) throw;
    own = pack_failure(failure, name());
  }
  if (always) always();
  for (const std::string& failure : all_gather(own)) {
    if (!failure.empty()) throw_packed(failure);
  }
}

void World::on_leader(const std::function<void()>& work) const {
  together([&] {
    if (leads()) work();
  });
}

std::string World::from_leader(const std::function<std::string()>& work) const {
  std::string result;
  on_leader([&] { result = work(); });
  result.resize(largest(std::ssize(result)));
  if (size() > 1 && !result.empty()) communicators_.hosts.broadcast(over(result, at::kByte))();
  return result;
}

std::vector<std::int64_t> World::gather_numbers(std::int64_t own) const {
  std::vector all(size(), own);
  std::array mine{own};
  if (size() > 1) communicators_.hosts.all_gather(over(all, at::kLong), over(mine, at::kLong))();
  return all;
}

std::int64_t World::largest(std::int64_t own) const {
  return std::ranges::max(gather_numbers(own));
}

std::vector<std::string> World::all_gather(std::string_view own) const {
  std::string padded(own);
  if (size() == 1) return {padded};
  const std::vector<std::int64_t> lengths = gather_numbers(std::ssize(own));
  padded.resize(std::ranges::max(lengths));
  std::string all(size() * padded.size(), '\0');
  if (!all.empty())
    communicators_.hosts.all_gather(over(all, at::kByte), over(padded, at::kByte))();

  std::vector<std::string> texts;
  texts.reserve(lengths.size());
  for (const std::int64_t length : lengths)
    texts.push_back(all.substr(texts.size() * padded.size(), length));
  return texts;
}

Tensor World::rows_to_leader(const Tensor& own) const {
  const std::vector<std::int64_t> rows = gather_numbers(own.size(0));
  std::vector parts{own.cpu().contiguous()};
  if (!leads()) {
    if (own.numel() > 0) communicators_.hosts.send(parts.front(), 0)();
    return parts.front().narrow(0, 0, 0);
  }
  std::vector<std::int64_t> shape = own.sizes().vec();
  for (std::int64_t other = 1; other < size(); ++other) {
    shape.front() = rows[other];
    parts.push_back(parts.front().new_empty(shape));
    if (parts.back().numel() > 0) communicators_.hosts.receive(parts.back(), other)();
  }
  return at::cat(parts);
}

void World::all_reduce(const Tensor& tensor) const {
  if (size() > 1) devices().all_reduce({tensor.view(-1)})();
}

}  // namespace ftune
