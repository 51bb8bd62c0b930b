// The log, on standard error. Control characters in a message are shown, never obeyed.
#pragma once

#include <string_view>
#include <utility>

#include <fmt/format.h>

namespace ftune::log {

enum class Level { info, warning, error };

void write(Level level, std::string_view message);

template <typename... Args>
void info(fmt::format_string<Args...> message, Args&&... args) {
  write(Level::info, fmt::format(message, std::forward<Args>(args)...));
}

template <typename... Args>
void warn(fmt::format_string<Args...> message, Args&&... args) {
  write(Level::warning, fmt::format(message, std::forward<Args>(args)...));
}

// From here on only errors are written, and no status: for ranks that would repeat the first.
void quieten();

// Whether standard error is a terminal, on which `status` shows.
bool on_terminal();

// Sets the line that stays below the log and is redrawn in place; an empty one removes it.
// Does nothing without a terminal.
void status(std::string_view line);

}  // namespace ftune::log
