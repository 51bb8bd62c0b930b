#include "support/log.hpp"

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <string>

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "support/strings.hpp"

namespace ftune::log {
namespace {

std::atomic<bool> quiet = false;

class Console {
 public:
  void write(Level level, std::string_view message) {
    const std::scoped_lock lock(mutex_);
    if (!status_.empty()) draw("");
    logger_.set_pattern(level == Level::info ? "%v" : "%^%l:%$ %v");
    logger_.log(to_spdlog(level), printable(message));
    if (!status_.empty()) draw(status_);
  }

  void set_status(std::string_view line) {
    const std::scoped_lock lock(mutex_);
    if (line.empty() && status_.empty()) return;
    status_ = printable(line);
    draw(status_);
  }

 private:
  static spdlog::level::level_enum to_spdlog(Level level) {
    if (level == Level::error) return spdlog::level::err;
    return level == Level::warning ? spdlog::level::warn : spdlog::level::info;
  }

  // A line that wraps could not be erased, so it is cut to the terminal's width.
  static void draw(std::string_view line) {
    winsize size{};
    if (ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0) {
      line = line.substr(0, size.ws_col - 1U);
    }
    const std::string text = fmt::format("\r\x1b[K{}", line);
    std::fputs(text.c_str(), stderr);
  }

  std::mutex mutex_;
  std::string status_;
  spdlog::logger logger_{"ftune", std::make_shared<spdlog::sinks::stderr_color_sink_st>()};
};

Console& console() {
  static Console instance;
  return instance;
}

}  // namespace

void write(Level level, std::string_view message) {
  if (!quiet || level == Level::error) console().write(level, message);
}

void quieten() { quiet = true; }

bool on_terminal() {
  const char* kind = std::getenv("TERM");
  return isatty(STDERR_FILENO) == 1 && (kind == nullptr || std::string_view(kind) != "dumb");
}

void status(std::string_view line) {
  if (!quiet && on_terminal()) console().set_status(line);
}

}  // namespace ftune::log
