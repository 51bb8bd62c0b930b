#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace ftune::gguf {

enum class FileType : std::uint8_t { f32, f16, bf16, q8_0, q6_k, q5_k_m, q4_k_m };

// In the same order.
inline constexpr auto kFileTypeNames =
    std::to_array<std::string_view>({"f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m"});

inline std::string_view name_of(FileType type) {
  return kFileTypeNames.at(static_cast<std::size_t>(type));
}

}  // namespace ftune::gguf
