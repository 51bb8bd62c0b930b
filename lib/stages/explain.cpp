#include <new>
#include <string_view>

#include <c10/util/Exception.h>
#include <fmt/format.h>

#include "stages/commands.hpp"

namespace ftune {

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

}  // namespace ftune
