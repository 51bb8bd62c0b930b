// Failures, on their way from one rank to the others.
#pragma once

#include <exception>
#include <stdexcept>
#include <string>
#include <string_view>

namespace ftune {

// Work that was asked to give up did so. The state is as it was.
struct Abandoned : std::exception {};

// A collective broke, or ran out of time. No rank can count on another after that.
struct LostContact : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A second base of each failure that all ranks throw at the same point. They are still in step, so
// they can save.
struct Shared {};

// What to tell the user of an exception from any layer, LibTorch's included: no stack trace.
std::string explain(const std::exception& failure);

// Never empty. `where` comes before the message, unless it is empty.
std::string pack_failure(const std::exception& failure, std::string_view where);

// Throws Abandoned, or else a Shared Error or InputError.
[[noreturn]] void throw_packed(std::string_view packed);

}  // namespace ftune
