#include "model/blocks/side_by_side.hpp"

#include <algorithm>

#include "support/error.hpp"

namespace ftune {
namespace {

// The blocks' slots take turns. Their input is there once.
Saved interleaved(const Saved& first, const Saved& second) {
  Saved both(2 * std::max(first.size(), second.size()));
  for (std::size_t slot = 0; slot < first.size(); ++slot) both[2 * slot] = first[slot];
  for (std::size_t slot = 1; slot < second.size(); ++slot) both[2 * slot + 1] = second[slot];
  return both;
}

Saved take_slots(Saved& both, std::size_t side) {
  Saved own{both.front()};
  for (std::size_t slot = 2 + side; slot < both.size(); slot += 2)
    own.push_back(std::exchange(both[slot], {}));
  while (!own.back().defined()) own.pop_back();
  return own;
}

}  // namespace

Saved SideBySide::forward(Stream& stream, const Pass& pass) const {
  const Saved first = first_->forward(stream, pass);
  Stream beside{stream.residual};
  const Saved second = second_->forward(beside, pass);
  stream.branch.add_(beside.branch);
  return interleaved(first, second);
}

void SideBySide::backward(Saved saved, const Gradients& gradients, const Pass& pass) const {
  if (gradients.branch.values().is_alias_of(gradients.stream))
    throw Error("blocks side by side need their branch's gradient apart from the stream's");
  second_->backward(take_slots(saved, 1), gradients, pass);
  first_->backward(take_slots(saved, 0), gradients, pass);
}

}  // namespace ftune
