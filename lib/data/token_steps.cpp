#include "data/token_steps.hpp"

#include <algorithm>
#include <utility>

namespace ftune {

TokenSteps::TokenSteps(Mixture rows, std::vector<std::int64_t> lengths, std::int64_t budget,
                       const DataPosition& origin)
    : rows_(std::move(rows)), lengths_(std::move(lengths)), budget_(budget), origin_(origin) {
  const std::vector<std::int64_t>& ends = ends_in(origin.epoch);
  step_before_epoch_ = origin.step - (std::ranges::upper_bound(ends, origin.seen) - ends.begin());
}

DataPosition TokenSteps::locate(std::int64_t step) const {
  std::int64_t epoch = origin_.epoch;
  std::int64_t index = step - 1 - step_before_epoch_;
  while (index < 0 && epoch > 0) index += steps_in(--epoch);
  if (index < 0) return {step, -1, rows_.size(), 0, 1};  // Before the first step.
  while (index >= steps_in(epoch)) index -= steps_in(epoch++);
  const std::vector<std::int64_t>& ends = ends_in(epoch);
  return {step, epoch, ends[index], ends[index] - (index > 0 ? ends[index - 1] : 0), 1};
}

std::int64_t TokenSteps::last_step_of(std::int64_t epoch) const {
  if (epoch < origin_.epoch) return origin_.step;
  std::int64_t step = step_before_epoch_;
  for (std::int64_t each = origin_.epoch; each <= epoch; ++each) step += steps_in(each);
  return step;
}

std::int64_t TokenSteps::most_rows_in(std::int64_t epoch) const {
  std::int64_t most = 0;
  std::int64_t start = 0;
  for (const std::int64_t end : ends_in(epoch))
    most = std::max(most, end - std::exchange(start, end));
  return most;
}

const std::vector<std::int64_t>& TokenSteps::ends_in(std::int64_t epoch) const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::int64_t>& ends = ends_[epoch];
  if (!ends.empty()) return ends;
  std::int64_t tokens = 0;
  for (std::int64_t place = 0; place < rows_.size(); ++place) {
    const std::int64_t length = lengths_[rows_.row_at(epoch, place)];
    const bool is_origin = epoch == origin_.epoch && place == origin_.seen;
    if (tokens > 0 && (tokens + length > budget_ || is_origin)) {
      ends.push_back(place);
      tokens = 0;
    }
    tokens += length;
  }
  ends.push_back(rows_.size());
  return ends;
}

}  // namespace ftune
