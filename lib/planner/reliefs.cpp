#include "planner/reliefs.hpp"

#include <algorithm>
#include <utility>

namespace ftune {
namespace {

using Moved = FrozenWeights::Moved;
using State = Reliefs::State;

Moved weights_moved(const std::shared_future<FrozenWeights>& weights, const Placement& placement) {
  const bool moves_any = placement.embedding || placement.head || placement.layers > 0;
  return moves_any && weights.valid() ? weights.get().moved_by(placement) : Moved();
}

State state_moved(const std::vector<State>& by_unit, std::int64_t count, std::int64_t layers) {
  const std::vector<bool> moves = first_units(count, layers);
  State sum;
  for (std::size_t unit = 0; unit < by_unit.size(); ++unit) {
    if (moves[unit]) sum = {sum.freed + by_unit[unit].freed, sum.on_host + by_unit[unit].on_host};
  }
  return sum;
}

struct Parts {
  Parts(const Reliefs& reliefs, const Placement& placement)
      : model(weights_moved(reliefs.model, placement)),
        teacher(weights_moved(reliefs.teacher, placement.of_teacher())),
        optimizer(state_moved(reliefs.optimizer, placement.optimizer, reliefs.units.layers)),
        gradients(state_moved(reliefs.gradients, placement.gradients, reliefs.units.layers)) {
    if (reliefs.on_gpu) return;
    // The CPU's memory is the host's.
    for (Moved* moved : {&model, &teacher}) moved->freed -= std::exchange(moved->on_host, 0);
    optimizer = gradients = {};
  }

  std::int64_t on_host() const {
    return model.on_host + teacher.on_host + optimizer.on_host + gradients.on_host;
  }
  std::int64_t page_tables() const { return on_host() / kPinnedPerPageTableByte; }
  // A buffer that grows exists twice for a moment.
  std::int64_t staging() const { return std::max(model.largest_layer, teacher.largest_layer); }

  Moved model;
  Moved teacher;
  State optimizer;
  State gradients;
};

}  // namespace

std::vector<bool> first_units(std::int64_t count, std::int64_t layers) {
  std::vector<bool> among(Units{layers}.count());
  std::fill_n(among.begin() + Units::of_layer(0), std::min(count, layers), true);
  among[Units::kEmbedding] = count > layers;
  among.back() = count > layers + 1;
  return among;
}

// Kernels read and write state and gradients where they lie, about as fast as two copies in turn.
// Gradients are added to for each piece of a micro-batch, and then read and cleared.
Relief Reliefs::of(const Placement& placement) const {
  const Parts parts(*this, placement);
  const std::int64_t in_layers =
      state_moved(gradients, std::min(placement.gradients, units.layers), units.layers).freed;
  const bool has_head = first_units(placement.gradients, units.layers)[units.head()];
  return {.placement = placement,
          .freed = parts.model.freed + parts.teacher.freed + parts.optimizer.freed +
                   parts.gradients.freed - parts.page_tables(),
          .host = parts.on_host(),
          .staging = parts.staging(),
          .streamed = parts.model.layers,
          .teacher_streamed = parts.teacher.layers,
          .each_step = 2 * (parts.optimizer.freed + parts.gradients.freed) +
                       decoding_steps * (parts.model.layers + parts.model.head),
          .each_micro_batch = parts.model.head + parts.teacher.head,
          .each_tile = 2 * in_layers,
          .each_loss_chunk = has_head ? 2 * gradients[units.head()].freed : 0};
}

std::vector<Relief> Reliefs::ladder() const {
  std::vector<Relief> rungs;
  Placement next;
  // It goes past what would free nothing more.
  const auto climb = [&] {
    const Relief relief = of(next);
    if (relief.freed > (rungs.empty() ? 0 : rungs.back().freed)) rungs.push_back(relief);
  };
  const auto one_by_one = [&](std::int64_t Placement::* count) {
    while (next.*count < movable.*count) {
      ++(next.*count);
      climb();
    }
    next.*count = rungs.empty() ? 0 : rungs.back().placement.*count;
  };
  next.embedding = movable.embedding;
  climb();
  one_by_one(&Placement::teacher_layers);
  one_by_one(&Placement::layers);
  one_by_one(&Placement::optimizer);
  next.head = movable.head;
  climb();
  one_by_one(&Placement::gradients);
  return rungs;
}

void Reliefs::apply(MemoryPlan& memory) const {
  const Parts parts(*this, memory.plan.placement);
  PartitionPlan& first = memory.partitions.front();
  first.runtime += parts.page_tables();
  first.weights -= parts.model.freed;
  first.teacher -= parts.teacher.freed;
  first.training_state -= parts.optimizer.freed + parts.gradients.freed;
  first.staging += parts.staging();
  memory.host_weights += parts.model.on_host + parts.teacher.on_host;
  memory.host_state += parts.optimizer.on_host + parts.gradients.on_host;
}

}  // namespace ftune
