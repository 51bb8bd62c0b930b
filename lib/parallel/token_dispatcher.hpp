#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <vector>

#include "parallel/exchange.hpp"
#include "parallel/world.hpp"

namespace ftune {

// Rows for experts, sorted by expert. The work on them is done in place.
struct DispatchBuffer {
  Tensor ends;  // int64 [experts]: where each expert's rows end.
  Tensor rows;  // [rows, width]: inputs, which a forward pass turns into outputs.
  // Only for a backward pass, which turns the outputs' gradient into the inputs', and writes the
  // dot product of each output with its gradient to `gate_gradients`: fp32 [rows, 1].
  Tensor gradient;
  Tensor gate_gradients;
  // If the service takes scales: what each row's gradients are multiplied by. fp32 [rows, 1].
  Tensor scales;

  bool is_backward() const { return gradient.defined(); }
};

// Expert parallel (EP): sends rows by all-to-all to their experts' ranks, and the results back.
//
// The ranks of a group need not keep step within a layer: one may have more tiles, recompute what
// another kept, or have no batch at all. So each round starts with every rank saying what it wants,
// and none leaves a layer until all want nothing. Rows then travel in waves of a fixed size, so
// that the memory for them doesn't depend on how the router chooses.
class TokenDispatcher {
 public:
  // What this rank does for a unit's experts, given rows for only those that it holds.
  struct Service {
    std::int64_t experts = 0;  // Of all ranks.
    std::int64_t chosen = 0;   // By each token.
    std::int64_t width = 0;
    std::function<void(const DispatchBuffer&)> work;
    bool takes_scales = false;
  };
  using Send = std::function<void(const DispatchBuffer&)>;

  TokenDispatcher(ProcessGroup group, at::TensorOptions options);

  void add(std::int64_t unit, Service service) { services_.emplace(unit, std::move(service)); }
  bool idle() const { return services_.empty(); }

  // Has the same effect as the work itself would, on a rank that held all experts.
  void send(std::int64_t unit, const DispatchBuffer& dispatched) const {
    take_part(unit, dispatched);
  }
  // Works for the others until they are all done with the unit.
  void serve(std::int64_t unit) const;

  // On the meta device: it records the largest wave.
  Traffic traffic(bool training) const;

 private:
  struct Wave;
  // Each rank's `ends`, after a zero; all zero for a rank that sends nothing in this round.
  using Manifests = std::vector<std::vector<std::int64_t>>;

  void take_part(std::int64_t unit, const DispatchBuffer& own) const;
  DispatchBuffer nothing(const Service& service, bool is_backward) const;
  Wave plan_wave(const Manifests& manifests, std::int64_t number) const;
  void run(const Wave& wave, const Service& service, const DispatchBuffer& own) const;

  RankInfo rank_info_;
  Communicator communicator_;
  at::TensorOptions options_;
  std::int64_t quota_;  // Rows from one rank to another in a wave.
  std::map<std::int64_t, Service> services_;
};

}  // namespace ftune
