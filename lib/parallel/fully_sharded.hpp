#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "parallel/all_gather_buffer.hpp"
#include "parallel/exchange.hpp"
#include "parallel/token_dispatcher.hpp"
#include "parallel/world.hpp"

namespace ftune {

// FSDP (ZeRO-3): every rank keeps its rows of each weight and gradient. While one unit computes,
// the next one's weights are all-gathered, and the last one's gradients are reduce-scattered.
//
// So a pass takes all ranks. Before each, they agree on its kind, and one that has no such pass to
// make walks the same route without computing, unless the others ask for its experts.
class FullySharded final : public Exchange {
 public:
  // For the tensors that are sharded over one process group.
  struct Buffers {
    ProcessGroup group;
    AllGatherBuffer weights;
    AllGatherBuffer gradients;
  };
  // `dispatcher` may be null. A vision tower lies in the embedding's unit, so if it is trained, the
  // backward pass needs that unit's weights too.
  FullySharded(World world, Units units, bool trains_tower, std::vector<Buffers> buffers,
               std::shared_ptr<const TokenDispatcher> dispatcher, at::Device device);

  void begin(PassKind pass) override;
  void fetch(std::int64_t unit) override { arrive({Stop::fetch, unit}); }
  void reduce(std::int64_t unit) override { arrive({Stop::reduce, unit}); }
  void settle() override { begin(PassKind::none); }
  Traffic traffic() const override;

 private:
  struct Stop {
    enum Kind : std::uint8_t { fetch, reduce } kind;
    std::int64_t unit;

    bool operator==(const Stop&) const = default;
  };
  // An all-gather buffer, its shard buffers, and the one collective that may be using them.
  struct Collective {
    Collective(AllGatherBuffer from, ProcessGroup among, at::Device device);
    void start_gather(std::int64_t of);
    void finish_gather();
    void start_scatter(std::int64_t of);
    void finish_scatter();

    Tensor shard_buffer() const { return own.narrow(0, 0, buffer.shard_bytes(unit)); }
    Tensor shard_buffers() const;

    AllGatherBuffer buffer;
    ProcessGroup group;
    Tensor own;
    Tensor all;
    std::int64_t unit = 0;
    Pending wait;
  };

  std::vector<Stop> route_of(PassKind pass) const;
  void arrive(Stop stop);
  void take_next_stop();
  void prefetch();

  World world_;
  Units units_;
  bool trains_tower_;
  std::vector<Collective> weights_;
  std::vector<Collective> gradients_;
  std::shared_ptr<const TokenDispatcher> dispatcher_;
  std::vector<Stop> ahead_;              // The rest of the route, with the next stop last.
  std::optional<std::int64_t> fetched_;  // At the last stop.
};

}  // namespace ftune
