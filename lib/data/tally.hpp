#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace ftune {

// Counts rows that have something in common, and keeps the first few to show.
class Tally {
 public:
  // A row that is added again straight away, for another of its examples, counts once.
  void add(std::string_view source, std::string_view detail = {});

  std::int64_t count() const { return count_; }
  bool empty() const { return count_ == 0; }

  // "train.jsonl:12: detail", a line for each that was kept, then how many more there are.
  std::string list() const;
  // "3 rows with no target (the first is train.jsonl:12)", for the `trait` "with no target".
  std::string summary(std::string_view trait = {}) const;

 private:
  std::int64_t count_ = 0;
  std::vector<std::string> first_;
  std::string last_source_;
};

}  // namespace ftune
