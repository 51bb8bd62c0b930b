#include "parallel/data_parallel.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

namespace ftune {

DataParallel::DataParallel(World world, Units units, std::span<const Parameter> parameters)
    : world_(std::move(world)),
      gradients_(units.count()),
      top_(std::max(units.head(), units.layers)) {
  for (const Parameter& parameter : parameters) {
    if (parameter.gradient.defined()) gradients_[parameter.unit].push_back(parameter.gradient);
  }
}

// A tied head comes out of turn, and waits until the embedding has added its part.
void DataParallel::reduce(std::int64_t unit) {
  if (!in_last_pass_ || unit != next_unit()) return;
  sums_.push_back(gradients_[unit].empty() ? Pending([] {})
                                           : world_.devices().all_reduce(gradients_[unit]));
}

void DataParallel::settle() {
  while (in_last_pass_ && next_unit() >= 0) reduce(next_unit());
  in_last_pass_ = false;
  for (const Pending& wait : std::exchange(sums_, {})) wait();
}

Traffic DataParallel::traffic() const {
  std::int64_t bytes = 0;
  for (const Tensor& gradient : std::views::join(gradients_))
    bytes += gradient.numel() * gradient.element_size();
  return {.sent_each_step = 2 * bytes * (world_.size() - 1) / world_.size()};
}

}  // namespace ftune
