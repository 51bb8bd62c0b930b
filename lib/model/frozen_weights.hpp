// What it frees and what it takes to place a model's frozen weights on the host.
#pragma once

#include <cstdint>
#include <vector>

#include "model/model.hpp"
#include "plan/placement.hpp"

namespace ftune {

// Sizes are in bytes, and are read off meta models.
class FrozenWeights {
 public:
  // The same model twice: with nothing placed on the host, and with `Model::movable` there.
  FrozenWeights(const Model& resident, const Model& placed);

  struct Moved {
    std::int64_t freed = 0;  // Of the device, after the buffers for streaming. It may be negative.
    std::int64_t on_host = 0;
    std::int64_t layers = 0;  // Of those: they travel once in each direction of a pass,
    std::int64_t head = 0;    // and this once in a pass.
    std::int64_t largest_layer = 0;
  };
  Moved moved_by(const Placement& placement) const;

 private:
  struct Unit {
    std::int64_t on_device = 0;
    std::int64_t on_host = 0;
  };
  static std::vector<Unit> count(const Model& model);

  Units units_;
  Placement movable_;
  std::vector<Unit> changes_;  // For each unit, from resident to placed.
};

}  // namespace ftune
