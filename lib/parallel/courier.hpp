#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <vector>

#include "parallel/exchange.hpp"
#include "parallel/team.hpp"

namespace ftune {

// Rows for experts, sorted by expert. The work on them is done in place.
struct Parcel {
  Tensor ends;  // int64 [experts]: where each expert's rows end.
  Tensor rows;  // [rows, width]: inputs, which a forward pass turns into outputs.
  // Only for a backward pass, which turns the outputs' gradient into the inputs', and writes the
  // dot product of each output with its gradient to `sways`: fp32 [rows, 1].
  Tensor gradient;
  Tensor sways;

  bool goes_back() const { return gradient.defined(); }
};

// Takes parcels to the ranks that hold their experts, and brings the results back.
//
// The ranks of a group need not keep step within a layer: one may have more tiles, recompute what
// another kept, or have no batch at all. So each round starts with every rank saying what it wants,
// and none leaves a layer until all want nothing. Rows then travel in waves of a fixed size, so
// that the memory for them doesn't depend on how the router chooses.
class Courier {
 public:
  // What this rank does for a unit's experts, on parcels of only its own.
  struct Service {
    std::int64_t experts = 0;  // Of all ranks.
    std::int64_t chosen = 0;   // By each token.
    std::int64_t width = 0;
    std::function<void(const Parcel&)> work;
  };
  using Send = std::function<void(const Parcel&)>;

  Courier(Circle group, at::TensorOptions options);

  void add(std::int64_t unit, Service service) { services_.emplace(unit, std::move(service)); }
  bool idle() const { return services_.empty(); }

  // Has the same effect as the work itself would, on a rank that held all experts.
  void send(std::int64_t unit, const Parcel& parcel) const { take_part(unit, parcel); }
  // Works for the others until they are all done with the unit.
  void serve(std::int64_t unit) const;

  // On the meta device: it records the largest wave.
  Overhead overhead(bool training) const;

 private:
  struct Wave;
  // Each rank's `ends`, after a zero; all zero for a rank that sends nothing in this round.
  using Manifests = std::vector<std::vector<std::int64_t>>;

  void take_part(std::int64_t unit, const Parcel& own) const;
  Parcel nothing(const Service& service, bool goes_back) const;
  Wave plan_wave(const Manifests& manifests, std::int64_t number) const;
  void run(const Wave& wave, const Service& service, const Parcel& own) const;

  Seat seat_;
  Channel channel_;
  at::TensorOptions options_;
  std::int64_t quota_;  // Rows from one rank to another in a wave.
  std::map<std::int64_t, Service> services_;
};

}  // namespace ftune
