#include "parallel/replicas.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

namespace ftune {

Replicas::Replicas(Team team, Units units, std::span<const Parameter> parameters)
    : team_(std::move(team)),
      gradients_(units.count()),
      top_(std::max(units.head(), units.layers)) {
  for (const Parameter& parameter : parameters) {
    if (parameter.gradient.defined()) gradients_[parameter.unit].push_back(parameter.gradient);
  }
}

// A tied head comes out of turn, and waits until the embedding has added its part.
void Replicas::reduce(std::int64_t unit) {
  if (!in_last_pass_ || unit != next_unit()) return;
  sums_.push_back(gradients_[unit].empty() ? Pending([] {})
                                           : team_.devices().sum(gradients_[unit]));
}

void Replicas::settle() {
  while (in_last_pass_ && next_unit() >= 0) reduce(next_unit());
  in_last_pass_ = false;
  for (const Pending& wait : std::exchange(sums_, {})) wait();
}

Overhead Replicas::overhead() const {
  std::int64_t bytes = 0;
  for (const Tensor& gradient : std::views::join(gradients_))
    bytes += gradient.numel() * gradient.element_size();
  return {.sent_each_step = 2 * bytes * (team_.size() - 1) / team_.size()};
}

}  // namespace ftune
