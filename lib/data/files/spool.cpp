#include "data/files/spool.hpp"

#include <cerrno>
#include <cstdlib>

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "support/error.hpp"

namespace ftune {
namespace {

// /var/tmp comes before /tmp, which is often held in memory.
int open_nameless_file() {
  for (const char* folder : {static_cast<const char*>(std::getenv("TMPDIR")), "/var/tmp", "/tmp"}) {
    if (folder == nullptr || *folder == '\0') continue;
    std::string name = fmt::format("{}/ftune-XXXXXX", folder);
    if (const int descriptor = mkostemp(name.data(), O_CLOEXEC); descriptor >= 0) {
      unlink(name.c_str());
      return descriptor;
    }
  }
  return memfd_create("ftune", MFD_CLOEXEC);
}

[[noreturn]] void fail() {
  throw Error("can't write a temporary file: {}. Set TMPDIR to a folder with room",
              last_system_error());
}

}  // namespace

Spool::Spool() : descriptor_(open_nameless_file()) {
  if (descriptor_ < 0) fail();
}

Spool::~Spool() { close(descriptor_); }

void Spool::write(std::string_view bytes) {
  constexpr std::size_t most_buffered = 1 << 20;
  buffer_ += bytes;
  if (buffer_.size() >= most_buffered) flush();
}

MappedFile Spool::map() {
  flush();
  return MappedFile(fmt::format("/proc/self/fd/{}", descriptor_));
}

void Spool::flush() {
  for (std::string_view rest = buffer_; !rest.empty();) {
    const ssize_t written = ::write(descriptor_, rest.data(), rest.size());
    if (written < 0 && errno != EINTR) fail();
    if (written > 0) rest.remove_prefix(written);
  }
  buffer_.clear();
}

}  // namespace ftune
