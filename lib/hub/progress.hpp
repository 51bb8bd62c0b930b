#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace ftune::hub {

// Shows how far a download is: a live line on a terminal, else a plain line now and then.
class Progress {
 public:
  Progress(std::string subject, std::int64_t total_bytes, bool is_shown);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void add_received(std::int64_t bytes);
  // Bytes that were here already, or, if negative, that were thrown away. They have no speed.
  void add_found(std::int64_t bytes) { done_ += bytes; }
  void finish() const;

 private:
  using Clock = std::chrono::steady_clock;

  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  std::string subject_;
  std::int64_t total_;
  std::int64_t done_ = 0;
  std::int64_t received_ = 0;
  bool is_shown_;
  bool on_terminal_;
  Clock::time_point start_ = Clock::now();
  double last_shown_ = 0;
};

}  // namespace ftune::hub
