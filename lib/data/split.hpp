#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "data/dataset.hpp"
#include "data/row_key.hpp"

namespace ftune {

struct Split {
  Dataset kept;
  Dataset held_out;
  std::string held_out_rows;  // A hash that tells this split from others. Results record it.
};

// Holds out about `fraction` of the examples, chosen by `seed` and by `rows`, which has the key of
// each one's row. Those of one row stay on one side, as do rows with the same key or the same ids,
// and both sides stay in file order. Throws InputError unless each gets an example.
Split hold_out(const Dataset& dataset, std::span<const RowKey> rows, double fraction,
               std::int64_t seed);

// As runs that began in checkpoint format 1 do it: each example is chosen by its own ids. The
// `held_out_rows` are `kSplitByTokens` and the fingerprint of the held-out examples.
Split hold_out_by_tokens(const Dataset& dataset, double fraction, std::int64_t seed);
inline constexpr std::string_view kSplitByTokens = "by tokens: ";

// Those whose index is `wanted`, in order.
Dataset select_examples(const Dataset& dataset, const std::function<bool(std::int64_t)>& wanted);

}  // namespace ftune
