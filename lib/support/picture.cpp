#include "support/picture.hpp"

#include <fstream>

#include "support/error.hpp"
#include "support/files.hpp"

namespace ftune {

std::string Picture::read_bytes() const {
  if (path.empty()) return bytes;
  if (!is_inline()) return read_file(path);
  std::string part(byte_count, '\0');
  std::ifstream file(path, std::ios::binary);
  if (!file.seekg(offset).read(part.data(), byte_count))
    throw Error("the temporary copy of {} can't be read: {}", name, last_system_error());
  return part;
}

}  // namespace ftune
