#include "parallel/shards.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

#include <ATen/ops/zeros.h>

#include "support/error.hpp"

namespace ftune {

Shards::Post::Post(Window from, std::int64_t ranks, at::Device device)
    : window(std::move(from)),
      own(at::zeros({window.largest_slip()}, at::dtype(at::kByte).device(device))),
      all(own.new_zeros({ranks * own.numel()})) {
  window.clear();
}

Tensor Shards::Post::slips(std::int64_t of) const {
  const std::int64_t ranks = all.numel() / own.numel();
  return all.narrow(0, 0, ranks * window.slip_bytes(of)).view({ranks, -1});
}

Shards::Shards(Team team, Units units, Windows windows, at::Device device)
    : team_(std::move(team)),
      units_(units),
      weights_(std::move(windows.weights), team_.size(), device),
      gradients_(std::move(windows.gradients), team_.size(), device) {}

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
  const auto [kind, unit] = ahead_.back();
  ahead_.pop_back();
  if (kind == Stop::fetch) {
    weights_.wait();
    weights_.window.fill_from(unit, weights_.slips(unit));
    gather_ahead();
  } else if (gradients_.window.slip_bytes(unit) > 0) {
    finish_scatter();
    gradients_.window.empty_into(unit, gradients_.slips(unit));
    gradients_.unit = unit;
    gradients_.wait = team_.devices().sum_and_scatter(
        gradients_.slip(unit).view(at::kFloat), gradients_.slips(unit).view(-1).view(at::kFloat));
  }
  if (ahead_.empty()) finish_scatter();
}

void Shards::gather_ahead() {
  const auto in_order = std::views::reverse(ahead_);
  const auto next = std::ranges::find(in_order, Stop::fetch, &Stop::kind);
  if (next == in_order.end()) return;
  weights_.window.write_slip(next->unit, weights_.slip(next->unit));
  weights_.wait =
      team_.devices().gather(weights_.slips(next->unit).view(-1), weights_.slip(next->unit));
}

void Shards::finish_scatter() {
  if (!gradients_.wait) return;
  std::exchange(gradients_.wait, {})();
  gradients_.window.add_slip(gradients_.unit, gradients_.slip(gradients_.unit));
}

Overhead Shards::overhead() const {
  Overhead overhead;
  for (const Post* post : {&weights_, &gradients_})
    overhead.buffers += post->window.bytes() + post->own.numel() + post->all.numel();
  for (const auto [kind, unit] : route_of(Trip::there_and_back)) {
    const Window& window = (kind == Stop::fetch ? weights_ : gradients_).window;
    overhead.sent_each_micro_batch += (team_.size() - 1) * window.slip_bytes(unit);
  }
  return overhead;
}

}  // namespace ftune
