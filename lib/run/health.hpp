#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "optim/spikes.hpp"
#include "recipe/objectives/declaration.hpp"
#include "report/metrics.hpp"

namespace ftune {

// What a run's metrics say of it. It follows from them alone, so a resumed run sees the same.
class Health {
 public:
  // `metrics` is the lines so far. The objective must outlive it.
  Health(const ObjectiveDeclaration& objective, std::string_view metrics);

  struct Spike {
    std::string_view what;  // "loss"
    double value = 0;
    double usual = 0;
  };
  // Gives the spikes that are worth a warning.
  std::vector<Spike> add(const StepMetrics& metrics);

  // The latest step whose update was applied, or 0.
  std::int64_t last_update() const { return last_update_; }
  // Whether any update had a gradient and a rate.
  bool has_moved() const { return has_moved_; }
  bool last_update_spiked() const { return last_update_spiked_; }
  // The latest step whose weights gave an ordinary step after it. Later ones may be ruined.
  std::int64_t sound_step() const { return sound_step_; }
  // Whether the objective's headline metric was ever finite.
  bool has_score() const { return has_score_; }
  // Whether the latest step passed the objective's limit.
  bool is_past_limit() const { return is_past_limit_; }

 private:
  const ObjectiveDeclaration* objective_;
  SpikeDetector losses_{3, /*fewest=*/1};
  SpikeDetector gradient_norms_{10, /*fewest=*/1};
  std::int64_t watched_ = 0;
  std::int64_t last_update_ = 0;
  bool has_moved_ = false;
  bool last_update_spiked_ = false;
  std::int64_t sound_step_ = 0;
  bool is_past_limit_ = false;
  bool has_score_ = false;
};

}  // namespace ftune
