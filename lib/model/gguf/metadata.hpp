#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

namespace ftune::gguf {

// A file has whole numbers in 32 bits, without a sign unless they are in a list, and others as
// fp32.
using Value = std::variant<bool, std::int64_t, double, std::string, std::vector<bool>,
                           std::vector<std::int32_t>, std::vector<float>, std::vector<std::string>>;

using Metadata = std::map<std::string, Value>;

}  // namespace ftune::gguf
