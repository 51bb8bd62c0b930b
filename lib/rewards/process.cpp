#include "rewards/process.hpp"

#include <utility>

#include <fmt/ranges.h>

#include "support/error.hpp"
#include "support/log.hpp"
#include "text/utf8.hpp"

namespace ftune::rewards {
namespace {

constexpr std::int64_t most_logged = 200;  // For one request.
constexpr std::size_t most_kept = 40;

}  // namespace

Process::Process(std::string name, const ProgramRecipe& program, const Command& command)
    : command_(&command), name_(std::move(name)) {
  try {
    child_.emplace(command.words(), [this](std::string_view line) { note_printed(line); });
  } catch (const Error& error) {
    if (!program.run.empty()) throw Error("{}", command.conceal(error.what()));
    throw Error("{}. Name a Python with its `python` key, or FTUNE_PYTHON", error.what());
  }
}

void Process::send(std::string_view line) {
  last_lines_.clear();
  lines_printed_ = 0;
  child_.value().send(line);
}

std::optional<std::string> Process::receive(double seconds) {
  ChildProcess& child = child_.value();
  std::optional<std::string> line = child.receive(seconds);
  if (!line && child.ending()) throw Error("it {}{}", *child.ending(), last_words());
  return line;
}

void Process::time_out(double seconds) {
  child_.value().terminate();  // Which makes Python print where it was.
  throw Error("it gave no reply within its timeout_s of {} s{}", seconds, last_words());
}

void Process::dismiss() {
  lines_printed_ = most_logged + 1;
  child_.value().terminate();
}

void Process::note_printed(std::string_view bytes) {
  std::string line = utf8::repair(command_->conceal(bytes));
  if (lines_printed_ < most_logged) log::info("{}: {}", name_, line);
  if (lines_printed_ == most_logged) log::info("{}: (further lines are left out)", name_);
  ++lines_printed_;
  if (last_lines_.size() == most_kept) last_lines_.pop_front();
  last_lines_.push_back(std::move(line));
}

std::string Process::last_words() const {
  if (last_lines_.empty()) return "";
  return fmt::format(". It last printed:\n{}", fmt::join(last_lines_, "\n"));
}

}  // namespace ftune::rewards
