#include "hub/progress.hpp"

#include <algorithm>
#include <utility>

#include "support/log.hpp"
#include "support/strings.hpp"

namespace ftune::hub {
namespace {

// Less than this is over before anyone wonders.
constexpr std::int64_t worth_announcing = 1 << 20;

}  // namespace

Progress::Progress(std::string subject, std::int64_t total_bytes, bool is_shown)
    : subject_(std::move(subject)),
      total_(total_bytes),
      is_shown_(is_shown),
      on_terminal_(log::on_terminal()) {
  if (is_shown_ && !on_terminal_ && total_ >= worth_announcing) {
    log::info("Downloading {} of {}", human_bytes(total_), subject_);
  }
}

Progress::~Progress() {
  if (is_shown_) log::status("");
}

void Progress::add_received(std::int64_t bytes) {
  done_ += bytes;
  received_ += bytes;
  if (!is_shown_) return;
  const double now = seconds();
  // Plain lines thin out, so that an hour's download leaves a dozen in a log.
  if (now - last_shown_ < (on_terminal_ ? 0.1 : std::max(10.0, last_shown_ / 2))) return;
  last_shown_ = now;
  const double speed = static_cast<double>(received_) / now;
  const std::string line =
      fmt::format("Downloading {}: {} of {}, {}/s, {} left", subject_, human_bytes(done_),
                  human_bytes(total_), human_bytes(static_cast<std::int64_t>(speed)),
                  human_duration(static_cast<double>(total_ - done_) / speed));
  if (on_terminal_) {
    log::status(line);
  } else {
    log::info("{}", line);
  }
}

void Progress::finish() const {
  if (!is_shown_ || received_ < worth_announcing) return;
  log::info("Downloaded {} of {} in {}", human_bytes(received_), subject_,
            human_duration(seconds()));
}

}  // namespace ftune::hub
