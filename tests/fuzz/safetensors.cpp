// The input is a safetensors file. If it starts with a brace, its first line is the header, and the
// length before it is made to fit.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "tests/fuzz/fuzz.hpp"
#include "weights/safetensors_header.hpp"

namespace ftune::fuzz {

void safetensors(std::string_view input) {
  const std::uint64_t length = std::min(input.find('\n'), input.size());
  const std::size_t lead = input.starts_with('{') ? sizeof length : 0;
  std::vector<char> file(lead + input.size());
  if (lead > 0) std::memcpy(file.data(), &length, lead);
  std::ranges::copy(input, file.data() + lead);

  std::vector<bool> is_taken(file.size());
  for (const StoredTensor& tensor : list_stored_tensors({file.data(), file.size()}, "input")) {
    for (const char& byte : tensor.bytes) {
      require(!is_taken.at(&byte - file.data()), "tensors share no byte");
      is_taken.at(&byte - file.data()) = true;
    }
    std::int64_t bytes = 2;
    for (const std::int64_t size : tensor.shape) {
      require(size >= 0, "sizes aren't negative");
      bytes *= size;
    }
    require(tensor.type != "BF16" || bytes == std::ssize(tensor.bytes), "bytes fill the shape");
  }
}

}  // namespace ftune::fuzz
