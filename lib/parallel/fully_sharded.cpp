#include "parallel/fully_sharded.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include <ATen/ops/zeros.h>

#include "support/error.hpp"

namespace ftune {

FullySharded::Collective::Collective(AllGatherBuffer from, ProcessGroup among, at::Device device)
    : buffer(std::move(from)),
      group(std::move(among)),
      own(at::zeros({buffer.largest_shard()}, at::dtype(at::kByte).device(device))),
      all(own.new_zeros({group.rank_info.ranks * own.numel()})) {
  buffer.clear();
}

Tensor FullySharded::Collective::shard_buffers() const {
  const std::int64_t ranks = group.rank_info.ranks;
  return all.narrow(0, 0, ranks * buffer.shard_bytes(unit)).view({ranks, -1});
}

void FullySharded::Collective::start_gather(std::int64_t of) {
  if (buffer.shard_bytes(of) == 0) return;
  unit = of;
  buffer.write_shard(unit, shard_buffer());
  wait = group.communicator.all_gather(shard_buffers().view(-1), shard_buffer());
}

void FullySharded::Collective::finish_gather() {
  if (!wait) return;
  std::exchange(wait, {})();
  buffer.fill_from(unit, shard_buffers());
}

void FullySharded::Collective::start_scatter(std::int64_t of) {
  if (buffer.shard_bytes(of) == 0) return;
  finish_scatter();
  unit = of;
  buffer.empty_into(unit, shard_buffers());
  wait = group.communicator.reduce_scatter(shard_buffer().view(at::kFloat),
                                           shard_buffers().view(-1).view(at::kFloat));
}

void FullySharded::Collective::finish_scatter() {
  if (!wait) return;
  std::exchange(wait, {})();
  buffer.add_shard(unit, shard_buffer());
}

FullySharded::FullySharded(World world, Units units, bool trains_tower,
                           std::vector<Buffers> buffers,
                           std::shared_ptr<const TokenDispatcher> dispatcher, at::Device device)
    : world_(std::move(world)),
      units_(units),
      trains_tower_(trains_tower),
      dispatcher_(std::move(dispatcher)) {
  for (auto& [group, weights, gradients] : buffers) {
    weights_.emplace_back(std::move(weights), group, device);
    gradients_.emplace_back(std::move(gradients), group, device);
  }
}

std::vector<FullySharded::Stop> FullySharded::route_of(PassKind pass) const {
  std::vector<Stop> route;
  if (pass == PassKind::none) return route;
  route.push_back({Stop::fetch, Units::kEmbedding});
  for (std::int64_t layer = 0; layer < units_.layers; ++layer)
    route.push_back({Stop::fetch, Units::of_layer(layer)});
  route.push_back({Stop::fetch, units_.head()});
  if (pass == PassKind::forward) return route;

  route.push_back({Stop::reduce, units_.head()});
  for (std::int64_t layer = units_.layers - 1; layer >= 0; --layer) {
    route.push_back({Stop::fetch, Units::of_layer(layer)});
    route.push_back({Stop::reduce, Units::of_layer(layer)});
  }
  if (trains_tower_) route.push_back({Stop::fetch, Units::kEmbedding});
  route.push_back({Stop::reduce, Units::kEmbedding});
  return route;
}

void FullySharded::begin(PassKind pass) {
  for (std::optional<PassKind> agreed; agreed != pass;) {
    while (!ahead_.empty()) take_next_stop();
    agreed = static_cast<PassKind>(world_.largest(static_cast<std::int64_t>(pass)));
    ahead_ = route_of(*agreed);
    std::ranges::reverse(ahead_);
    prefetch();
  }
}

void FullySharded::arrive(Stop stop) {
  if (ahead_.empty() || ahead_.back() != stop)
    throw Error("a pass left its route at unit {}. This is a fault in ftune", stop.unit);
  take_next_stop();
}

void FullySharded::take_next_stop() {
  if (dispatcher_ && fetched_) dispatcher_->serve(*fetched_);
  const auto [kind, unit] = ahead_.back();
  ahead_.pop_back();
  fetched_ = kind == Stop::fetch ? std::optional(unit) : std::nullopt;
  if (kind == Stop::fetch) {
    std::ranges::for_each(weights_, &Collective::finish_gather);
    prefetch();
  } else {
    for (Collective& collective : gradients_) collective.start_scatter(unit);
  }
  if (ahead_.empty()) std::ranges::for_each(gradients_, &Collective::finish_scatter);
}

void FullySharded::prefetch() {
  const auto in_order = std::views::reverse(ahead_);
  const auto next = std::ranges::find(in_order, Stop::fetch, &Stop::kind);
  if (next == in_order.end()) return;
  for (Collective& collective : weights_) collective.start_gather(next->unit);
}

Traffic FullySharded::traffic() const {
  const bool training = gradients_.front().buffer.bytes() > 0;
  Traffic traffic = dispatcher_ ? dispatcher_->traffic(training) : Traffic();
  for (const std::vector<Collective>* collectives : {&weights_, &gradients_}) {
    for (const Collective& collective : *collectives)
      traffic.buffers +=
          collective.buffer.bytes() + collective.own.numel() + collective.all.numel();
  }
  for (const auto [kind, unit] : route_of(PassKind::forward_backward)) {
    for (const Collective& collective : kind == Stop::fetch ? weights_ : gradients_)
      traffic.sent_each_micro_batch +=
          (collective.group.rank_info.ranks - 1) * collective.buffer.shard_bytes(unit);
  }
  return traffic;
}

}  // namespace ftune
