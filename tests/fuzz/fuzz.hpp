// A fuzz target hands libFuzzer's bytes to one parser. An InputError is the only fit way to fail.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "support/error.hpp"

namespace ftune {

void fuzz(std::string_view input);

}  // namespace ftune

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  try {
    ftune::fuzz({reinterpret_cast<const char*>(bytes), size});
  } catch (const ftune::InputError&) {
  }
  return 0;
}
