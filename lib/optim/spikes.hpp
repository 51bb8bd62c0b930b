#pragma once

#include <cstddef>
#include <deque>
#include <optional>

namespace ftune {

// Tells when a finite value stands far above those just before it.
class SpikeDetector {
 public:
  // It says nothing until it has seen `fewest` values.
  SpikeDetector(double factor, std::size_t fewest = 8) : factor_(factor), fewest_(fewest) {}

  // The recent median, if `value` is more than `factor` times that.
  std::optional<double> judge(double value) const;
  // The same, and it then counts among the recent values.
  std::optional<double> add(double value);

 private:
  double factor_;
  std::size_t fewest_;
  std::deque<double> recent_;
};

}  // namespace ftune
