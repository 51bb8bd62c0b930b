#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "data/example.hpp"

namespace ftune {

// Examples in file order, stored end to end.
class Dataset {
 public:
  void add(const Example& example);

  std::int64_t size() const { return std::ssize(token_starts_) - 1; }
  Example operator[](std::int64_t index) const;

  std::int64_t longest() const { return longest_; }
  std::int64_t token_count() const { return std::ssize(ids_); }
  std::int64_t target_count() const { return target_count_; }

  // SHA-256 over every example's ids and targets, in order. File names play no part.
  std::string fingerprint() const;

 private:
  std::vector<std::int32_t> ids_;
  std::vector<std::uint8_t> is_target_;
  std::vector<std::int64_t> token_starts_{0};
  std::string sources_;
  std::vector<std::int64_t> source_starts_{0};
  std::int64_t longest_ = 0;
  std::int64_t target_count_ = 0;
};

}  // namespace ftune
