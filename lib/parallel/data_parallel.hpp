#pragma once

#include <span>
#include <vector>

#include "parallel/exchange.hpp"
#include "parallel/world.hpp"
#include "tensor/parameter.hpp"

namespace ftune {

// Data parallel (DDP): every rank has the whole model. In a step's last pass, each unit's gradients
// are all-reduced while the backward pass goes on below it.
class DataParallel final : public Exchange {
 public:
  DataParallel(World world, Units units, std::span<const Parameter> parameters);

  void reduce(std::int64_t unit) override;
  void expect_last() override { in_last_pass_ = true; }
  void settle() override;
  Traffic traffic() const override;

 private:
  std::int64_t next_unit() const { return top_ - std::ssize(sums_); }

  World world_;
  std::vector<std::vector<Tensor>> gradients_;  // By unit.
  std::int64_t top_;
  bool in_last_pass_ = false;
  std::vector<Pending> sums_;  // From the top down.
};

}  // namespace ftune
