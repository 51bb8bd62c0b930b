// What the cases of the recurrent mixers share.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

#include <catch2/catch_test_macros.hpp>

#include "ops/recurrent.hpp"
#include "tensor/device.hpp"
#include "tests/ops/cases.hpp"

namespace ftune {

using Lengths = std::vector<std::int32_t>;

inline Lengths staircase(int longest) {
  Lengths lengths;
  for (int length = 1; length <= longest; ++length) lengths.push_back(length);
  return lengths;
}

// It has segments, and no tokens to speak of. If `shared`, the first is the parent of the others.
inline Batch batch_of(const Lengths& lengths, bool shared, at::Device device) {
  Lengths row_starts{0};
  Lengths key_starts{0};
  std::vector<std::int64_t> sources;
  for (const std::int32_t length : lengths) {
    if (shared && !sources.empty()) {
      for (std::int64_t row = 0; row < lengths.front(); ++row) sources.push_back(row);
    }
    for (std::int64_t i = 0; i < length; ++i) sources.push_back(row_starts.back() + i);
    row_starts.push_back(row_starts.back() + length);
    key_starts.push_back(static_cast<std::int32_t>(sources.size()));
  }
  Batch batch{.ids = upload(std::vector<std::int64_t>(row_starts.back()), device),
              .rows = Segments(row_starts, device),
              .keys = Segments(key_starts, device)};
  if (shared) batch.keys.sources = upload(sources, device);
  return batch;
}

// The last slots, backwards. The first belongs to no sequence.
inline ops::RecurrentStates draw_states(Inputs& in, std::int64_t elements, std::int64_t sequences) {
  std::vector<std::int64_t> slots;
  for (std::int64_t slot = sequences; slot > 0; --slot) slots.push_back(slot);
  return {in.matrix(sequences + 1, elements).to(at::kFloat).contiguous(),
          upload(slots, in.options().device())};
}

inline Tensor around(Inputs& in, std::int64_t count, double middle, double bound) {
  const Tensor drawn = in.matrix(1, count, bound).squeeze(0);
  return (drawn.to(at::kFloat) + middle).to(at::kBFloat16).to(in.options().dtype());
}

// `make_trip(lengths)` gives something to call, which has a mixer, an input, an output and
// gradients.
void check_neighbours_change_no_bit(const auto& make_trip) {
  constexpr std::int32_t kLength = 150;
  const auto alone = make_trip(Lengths{kLength});
  alone();
  for (const std::int32_t before : {1, 37, 64, 131}) {
    auto packed = make_trip(Lengths{before, kLength, 9});
    packed.mixer = alone.mixer;
    if (before == 37) {
      packed.input.fill_(NAN);
      packed.gradients.of_output.fill_(NAN);
    }
    const Tile own{before, kLength};
    own.of(packed.input).copy_(alone.input);
    own.of(packed.gradients.of_output).copy_(alone.gradients.of_output);
    packed();
    INFO("after " << before);
    CHECK(own.of(packed.output).equal(alone.output));
    CHECK(own.of(packed.gradients.of_input).equal(alone.gradients.of_input));
  }
}

}  // namespace ftune
