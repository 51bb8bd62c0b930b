#pragma once

#include <string>
#include <string_view>

#include "support/files.hpp"

namespace ftune {

// Bytes that may be too many for memory. They go to a temporary file that has no name, so nothing
// is left of it however the process ends.
class Spool {
 public:
  Spool();
  Spool(const Spool&) = delete;
  Spool& operator=(const Spool&) = delete;
  ~Spool();

  void write(std::string_view bytes);
  // Puts all that was written into the file.
  void flush();
  // For a child process to write to, in place of `write`.
  int descriptor() const { return descriptor_; }
  // All that was written. It outlasts the spool.
  MappedFile map();

 private:
  int descriptor_;
  std::string buffer_;
};

}  // namespace ftune
