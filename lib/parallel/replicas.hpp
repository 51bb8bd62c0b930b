#pragma once

#include <span>
#include <vector>

#include "parallel/exchange.hpp"
#include "parallel/team.hpp"
#include "tensor/parameter.hpp"

namespace ftune {

// Every rank has the whole model. In a step's last pass, each unit's gradients are summed over the
// ranks while the backward pass goes on below it.
class Replicas final : public Exchange {
 public:
  Replicas(Team team, Units units, std::span<const Parameter> parameters);

  void reduce(std::int64_t unit) override;
  void expect_last() override { in_last_pass_ = true; }
  void settle() override;
  Overhead overhead() const override;

 private:
  std::int64_t next_unit() const { return top_ - std::ssize(sums_); }

  Team team_;
  std::vector<std::vector<Tensor>> gradients_;  // By unit.
  std::int64_t top_;
  bool in_last_pass_ = false;
  std::vector<Pending> sums_;  // From the top down.
};

}  // namespace ftune
