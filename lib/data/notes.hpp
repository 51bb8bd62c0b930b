#pragma once

#include <string>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "support/log.hpp"

namespace ftune {

// What was logged while data was prepared, so that a run that finds it cached can log the same.
struct Notes {
  std::vector<std::pair<log::Level, std::string>> lines;

  template <typename... Args>
  void info(fmt::format_string<Args...> message, Args&&... args) {
    add(log::Level::info, fmt::format(message, std::forward<Args>(args)...));
  }

  template <typename... Args>
  void warn(fmt::format_string<Args...> message, Args&&... args) {
    add(log::Level::warning, fmt::format(message, std::forward<Args>(args)...));
  }

  void add(log::Level level, std::string line) {
    log::write(level, line);
    lines.emplace_back(level, std::move(line));
  }
};

}  // namespace ftune
