// libFuzzer's entry. FTUNE_FUZZ names the target.
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <map>

#include "support/error.hpp"
#include "tests/fuzz/fuzz.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  using namespace ftune;
  static const std::map<std::string_view, void (*)(std::string_view)> targets{
      {"picture", fuzz::picture},
      {"rows", fuzz::rows},
      {"safetensors", fuzz::safetensors},
      {"template", fuzz::chat_template},
      {"tokenizer", fuzz::tokenizer}};
  static const char* const name = std::getenv("FTUNE_FUZZ");
  try {
    targets.at(name == nullptr ? "" : name)({reinterpret_cast<const char*>(bytes), size});
  } catch (const InputError&) {
    return 0;
  }
  return 0;
}
