#pragma once

#include <optional>
#include <vector>

#include "parallel/exchange.hpp"
#include "parallel/team.hpp"
#include "parallel/window.hpp"

namespace ftune {

// Every rank keeps its rows of each weight and gradient. While one unit computes, the next one's
// weights are gathered, and the last one's gradients are summed and scattered.
//
// So a pass takes all ranks. Before each, they agree on its kind, and one that has no such pass to
// make walks the same route without computing.
class Shards final : public Exchange {
 public:
  struct Windows {
    Window weights;
    Window gradients;
  };
  Shards(Team team, Units units, Windows windows, at::Device device);

  void begin(Trip trip) override;
  void fetch(std::int64_t unit) override { arrive({Stop::fetch, unit}); }
  void reduce(std::int64_t unit) override { arrive({Stop::reduce, unit}); }
  void settle() override { begin(Trip::none); }
  Overhead overhead() const override;

 private:
  struct Stop {
    enum Kind : std::uint8_t { fetch, reduce } kind;
    std::int64_t unit;

    bool operator==(const Stop&) const = default;
  };
  // A window's buffers for travel, and the one collective that may be using them.
  struct Post {
    Post(Window from, std::int64_t ranks, at::Device device);
    Tensor slip(std::int64_t of) const { return own.narrow(0, 0, window.slip_bytes(of)); }
    Tensor slips(std::int64_t of) const;

    Window window;
    Tensor own;
    Tensor all;
    std::int64_t unit = 0;
    Pending wait;
  };

  std::vector<Stop> route_of(Trip trip) const;
  void arrive(Stop stop);
  void take_next_stop();
  void gather_ahead();
  void finish_scatter();

  Team team_;
  Units units_;
  Post weights_;
  Post gradients_;
  std::vector<Stop> ahead_;  // The rest of the route, with the next stop last.
};

}  // namespace ftune
