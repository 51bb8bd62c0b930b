#include "parallel/shards.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include <ATen/ops/zeros.h>

#include "support/error.hpp"

namespace ftune {

Shards::Post::Post(Window from, Circle among, at::Device device)
    : window(std::move(from)),
      circle(std::move(among)),
      own(at::zeros({window.largest_slip()}, at::dtype(at::kByte).device(device))),
      all(own.new_zeros({circle.seat.ranks * own.numel()})) {
  window.clear();
}

Tensor Shards::Post::slips() const {
  const std::int64_t ranks = circle.seat.ranks;
  return all.narrow(0, 0, ranks * window.slip_bytes(unit)).view({ranks, -1});
}

void Shards::Post::start_gather(std::int64_t of) {
  if (window.slip_bytes(of) == 0) return;
  unit = of;
  window.write_slip(unit, slip());
  wait = circle.channel.gather(slips().view(-1), slip());
}

void Shards::Post::finish_gather() {
  if (!wait) return;
  std::exchange(wait, {})();
  window.fill_from(unit, slips());
}

void Shards::Post::start_scatter(std::int64_t of) {
  if (window.slip_bytes(of) == 0) return;
  finish_scatter();
  unit = of;
  window.empty_into(unit, slips());
  wait = circle.channel.sum_and_scatter(slip().view(at::kFloat), slips().view(-1).view(at::kFloat));
}

void Shards::Post::finish_scatter() {
  if (!wait) return;
  std::exchange(wait, {})();
  window.add_slip(unit, slip());
}

Shards::Shards(Team team, Units units, std::vector<Windows> windows,
               std::shared_ptr<const Courier> courier, at::Device device)
    : team_(std::move(team)), units_(units), courier_(std::move(courier)) {
  for (auto& [circle, weights, gradients] : windows) {
    weights_.emplace_back(std::move(weights), circle, device);
    gradients_.emplace_back(std::move(gradients), circle, device);
  }
}

std::vector<Shards::Stop> Shards::route_of(Trip trip) const {
  std::vector<Stop> route;
  if (trip == Trip::none) return route;
  route.push_back({Stop::fetch, Units::kEmbedding});
  for (std::int64_t layer = 0; layer < units_.layers; ++layer)
    route.push_back({Stop::fetch, Units::of_layer(layer)});
  route.push_back({Stop::fetch, units_.head()});
  if (trip == Trip::forward) return route;

  route.push_back({Stop::reduce, units_.head()});
  for (std::int64_t layer = units_.layers - 1; layer >= 0; --layer) {
    route.push_back({Stop::fetch, Units::of_layer(layer)});
    route.push_back({Stop::reduce, Units::of_layer(layer)});
  }
  route.push_back({Stop::reduce, Units::kEmbedding});
  return route;
}

void Shards::begin(Trip trip) {
  for (std::optional<Trip> agreed; agreed != trip;) {
    while (!ahead_.empty()) take_next_stop();
    agreed = static_cast<Trip>(team_.largest(static_cast<std::int64_t>(trip)));
    ahead_ = route_of(*agreed);
    std::ranges::reverse(ahead_);
    gather_ahead();
  }
}

void Shards::arrive(Stop stop) {
  if (ahead_.empty() || ahead_.back() != stop)
    throw Error("a pass left its route at unit {}. This is a fault in ftune", stop.unit);
  take_next_stop();
}

void Shards::take_next_stop() {
  if (courier_ && fetched_) courier_->serve(*fetched_);
  const auto [kind, unit] = ahead_.back();
  ahead_.pop_back();
  fetched_ = kind == Stop::fetch ? std::optional(unit) : std::nullopt;
  if (kind == Stop::fetch) {
    std::ranges::for_each(weights_, &Post::finish_gather);
    gather_ahead();
  } else {
    for (Post& post : gradients_) post.start_scatter(unit);
  }
  if (ahead_.empty()) std::ranges::for_each(gradients_, &Post::finish_scatter);
}

void Shards::gather_ahead() {
  const auto in_order = std::views::reverse(ahead_);
  const auto next = std::ranges::find(in_order, Stop::fetch, &Stop::kind);
  if (next == in_order.end()) return;
  for (Post& post : weights_) post.start_gather(next->unit);
}

Overhead Shards::overhead() const {
  const bool training = gradients_.front().window.bytes() > 0;
  Overhead overhead = courier_ ? courier_->overhead(training) : Overhead();
  for (const std::vector<Post>* posts : {&weights_, &gradients_}) {
    for (const Post& post : *posts)
      overhead.buffers += post.window.bytes() + post.own.numel() + post.all.numel();
  }
  for (const auto [kind, unit] : route_of(Trip::there_and_back)) {
    for (const Post& post : kind == Stop::fetch ? weights_ : gradients_)
      overhead.sent_each_micro_batch += (post.circle.seat.ranks - 1) * post.window.slip_bytes(unit);
  }
  return overhead;
}

}  // namespace ftune
