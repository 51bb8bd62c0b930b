// Errors that users read. A message names the file, the place in it, and the mend.
#pragma once

#include <stdexcept>
#include <utility>

#include <fmt/format.h>

namespace ftune {

// Something failed while running: a full disk, a lost connection, too little memory.
class Error : public std::runtime_error {
 public:
  template <typename... Args>
  explicit Error(fmt::format_string<Args...> message, Args&&... args)
      : std::runtime_error(fmt::format(message, std::forward<Args>(args)...)) {}
};

// A recipe, an argument or an input file is wrong, and only the user can mend it.
class InputError : public Error {
 public:
  using Error::Error;
};

}  // namespace ftune
