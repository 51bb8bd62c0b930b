#include "parallel/failure.hpp"

#include <new>

#include <c10/util/Exception.h>
#include <fmt/format.h>

#include "support/error.hpp"

namespace ftune {
namespace {

// The first letter of a packed failure.
constexpr char kAbandoned = 'A';
constexpr char kBadInput = 'I';
constexpr char kFailed = 'F';

template <typename Kind>
struct SharedFailure : Kind, Shared {
  explicit SharedFailure(std::string_view message) : Kind("{}", message) {}
};

}  // namespace

std::string explain(const std::exception& failure) {
  constexpr std::string_view kUseLess =
      "Close other programs that use it, or set a lower memory.budget";
  if (dynamic_cast<const std::bad_alloc*>(&failure) != nullptr) {
    return fmt::format("the host ran out of memory. {}", kUseLess);
  }
  if (dynamic_cast<const c10::OutOfMemoryError*>(&failure) != nullptr) {
    return fmt::format("the GPU ran out of memory. {}", kUseLess);
  }
  if (const auto* error = dynamic_cast<const c10::Error*>(&failure)) {
    const std::string_view text = error->what_without_backtrace();
    return fmt::format("LibTorch: {}", text.substr(0, text.find('\n')));
  }
  return failure.what();
}

std::string pack_failure(const std::exception& failure, std::string_view where) {
  if (dynamic_cast<const Abandoned*>(&failure) != nullptr) return {kAbandoned};
  const char kind = dynamic_cast<const InputError*>(&failure) != nullptr ? kBadInput : kFailed;
  return fmt::format("{}{}{}{}", kind, where, where.empty() ? "" : ": ", explain(failure));
}

void throw_packed(std::string_view packed) {
  if (packed.front() == kAbandoned) throw Abandoned();
  if (packed.front() == kBadInput) throw SharedFailure<InputError>(packed.substr(1));
  throw SharedFailure<Error>(packed.substr(1));
}

}  // namespace ftune
