#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "parallel/courier.hpp"
#include "parallel/exchange.hpp"
#include "parallel/team.hpp"
#include "parallel/window.hpp"

namespace ftune {

// Every rank keeps its rows of each weight and gradient. While one unit computes, the next one's
// weights are gathered, and the last one's gradients are summed and scattered.
//
// So a pass takes all ranks. Before each, they agree on its kind, and one that has no such pass to
// make walks the same route without computing, unless the others ask for its experts.
class Shards final : public Exchange {
 public:
  // For the tensors that a circle shares.
  struct Windows {
    Circle circle;
    Window weights;
    Window gradients;
  };
  // `courier` may be null.
  Shards(Team team, Units units, std::vector<Windows> windows,
         std::shared_ptr<const Courier> courier, at::Device device);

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
    Post(Window from, Circle among, at::Device device);
    void start_gather(std::int64_t of);
    void finish_gather();
    void start_scatter(std::int64_t of);
    void finish_scatter();

    Tensor slip() const { return own.narrow(0, 0, window.slip_bytes(unit)); }
    Tensor slips() const;

    Window window;
    Circle circle;
    Tensor own;
    Tensor all;
    std::int64_t unit = 0;
    Pending wait;
  };

  std::vector<Stop> route_of(Trip trip) const;
  void arrive(Stop stop);
  void take_next_stop();
  void gather_ahead();

  Team team_;
  Units units_;
  std::vector<Post> weights_;
  std::vector<Post> gradients_;
  std::shared_ptr<const Courier> courier_;
  std::vector<Stop> ahead_;              // The rest of the route, with the next stop last.
  std::optional<std::int64_t> fetched_;  // At the last stop.
};

}  // namespace ftune
