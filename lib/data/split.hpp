#pragma once

#include <cstdint>
#include <functional>

#include "data/dataset.hpp"

namespace ftune {

struct Split {
  Dataset kept;
  Dataset held_out;
};

// Holds out about `fraction` of the examples, chosen by `seed`. Those of one row stay on one side,
// as do equal rows, and both sides stay in file order. Throws InputError unless each gets an
// example.
Split hold_out(const Dataset& dataset, double fraction, std::int64_t seed);

// Those whose index is `wanted`, in order.
Dataset select_examples(const Dataset& dataset, const std::function<bool(std::int64_t)>& wanted);

}  // namespace ftune
