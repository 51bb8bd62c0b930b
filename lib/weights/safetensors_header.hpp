// The layout of a safetensors file, apart from LibTorch so that it is cheap to fuzz.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace ftune {

struct StoredTensor {
  std::string name;
  std::string type;  // "BF16", "F32" and so on.
  std::vector<std::int64_t> shape;
  std::string_view bytes;
};

// The tensors in a file's `bytes`, of which no two share any. Each has the bytes that its shape
// needs, if its type is one of the format's. Throws InputError, which names `file`.
std::vector<StoredTensor> list_stored_tensors(std::string_view bytes, const std::string& file);

}  // namespace ftune
