#include "model/frozen_weights.hpp"

#include <algorithm>

#include "tensor/storages.hpp"

namespace ftune {

std::vector<FrozenWeights::Unit> FrozenWeights::count(const Model& model) {
  std::vector<Unit> units(model.units().count());
  Storages storages;
  for (const Parameter& parameter : model.parameters) {
    Unit& unit = units[parameter.unit];
    (parameter.on_host ? unit.on_host : unit.on_device) += storages.add(parameter.value);
  }
  for (const PackedWeight& packed : model.packed) {
    if (!packed.on_host) {
      units[packed.unit].on_device +=
          static_cast<std::int64_t>(packed.weight.codes.nbytes() + packed.weight.scales.nbytes());
    } else {
      units[packed.unit].on_host += storages.add(packed.weight.codes);
    }
  }
  return units;
}

FrozenWeights::FrozenWeights(const Model& resident, const Model& placed)
    : units_(resident.units()), movable_(resident.movable()), changes_(count(placed)) {
  const std::vector<Unit> before = count(resident);
  for (std::size_t unit = 0; unit < before.size(); ++unit) {
    changes_[unit].on_device -= before[unit].on_device;
    changes_[unit].on_host -= before[unit].on_host;
  }
}

FrozenWeights::Moved FrozenWeights::moved_by(const Placement& placement) const {
  const Placement own = placement.within(movable_);
  Moved moved;
  const auto move = [&](std::int64_t unit) {
    moved.freed -= changes_[unit].on_device;
    moved.on_host += changes_[unit].on_host;
    return changes_[unit].on_host;
  };
  if (own.embedding) move(Units::kEmbedding);
  if (own.head) moved.head = move(units_.head());
  for (std::int64_t layer = 0; layer < units_.layers; ++layer) {
    if (!own.streams(layer, units_.layers)) continue;
    const std::int64_t bytes = move(Units::of_layer(layer));
    moved.layers += bytes;
    moved.largest_layer = std::max(moved.largest_layer, bytes);
  }
  moved.freed -= std::min<std::int64_t>(own.layers, 2) * moved.largest_layer;
  return moved;
}

}  // namespace ftune
