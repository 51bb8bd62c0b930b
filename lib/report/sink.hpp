#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "report/summary.hpp"

namespace ftune {

// A line of metrics under the names that dashboards group by: train/loss, val/loss.
struct Scalars {
  std::int64_t step = 0;
  std::vector<std::pair<std::string, double>> values;  // Only those that are finite.
};

// Step 1's line also gives those of step 0, if the run validated then.
std::vector<Scalars> scalars_in(std::string_view line);

// Where a run is when this process takes it up.
struct Past {
  std::string_view metrics;  // The lines so far.
  std::int64_t step = 0;
  bool in_this_folder = false;  // Otherwise, what sinks left in the folder is another run's.

  std::vector<Scalars> steps() const;
};

// Something that follows a run. One that throws is dropped, and training goes on.
class Sink {
 public:
  virtual ~Sink() = default;

  // Between two steps, so it must not wait.
  virtual void add(const Scalars& scalars) = 0;
  virtual void end(RunState /*state*/) {}
};

}  // namespace ftune
