#include "support/files.hpp"

#include <cerrno>
#include <cstdio>
#include <fstream>
#include <sstream>
#include <system_error>
#include <utility>

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "support/error.hpp"

namespace ftune {
namespace {

Path hidden_beside(const Path& path, std::string_view suffix) {
  return path.parent_path() / fmt::format(".{}.{}", path.filename().string(), suffix);
}

[[noreturn]] void fail_to_write(const Path& path) {
  throw Error("{}: can't write it: {}", path.string(), last_system_error());
}

[[noreturn]] void fail_to_read(const Path& path) {
  throw InputError("{}: can't read it: {}", path.string(), last_system_error());
}

void refuse_folder(const Path& path) {
  std::error_code ignored;
  if (std::filesystem::is_directory(path, ignored)) {
    throw InputError("{}: this is a folder; expected a file", path.string());
  }
}

// A rename survives a power cut only once the folder that holds the name is synced.
void rename_durably(const Path& from, const Path& to) {
  if (std::rename(from.c_str(), to.c_str()) != 0) fail_to_write(to);
  const Path parent = to.has_parent_path() ? to.parent_path() : ".";
  const int folder = open(parent.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) fail_to_write(parent);
  fsync(folder);
  close(folder);
}

}  // namespace

std::string last_system_error() { return std::generic_category().message(errno); }

MappedFile::MappedFile(const Path& path) {
  refuse_folder(path);
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) fail_to_read(path);
  const off_t size = lseek(descriptor, 0, SEEK_END);
  void* start = size > 0 ? mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0) : nullptr;
  close(descriptor);
  if (size < 0 || start == MAP_FAILED) fail_to_read(path);
  bytes_ = {static_cast<const char*>(start), static_cast<std::size_t>(size)};
}

MappedFile::MappedFile(MappedFile&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}

MappedFile& MappedFile::operator=(MappedFile&& other) noexcept {
  std::swap(bytes_, other.bytes_);
  return *this;
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

void MappedFile::release(std::string_view part) const {
  const std::ptrdiff_t into_page = (part.data() - bytes_.data()) % sysconf(_SC_PAGESIZE);
  madvise(const_cast<char*>(part.data() - into_page), part.size() + into_page, MADV_DONTNEED);
}

std::string read_file(const Path& path) {
  refuse_folder(path);
  const std::ifstream file(path, std::ios::binary);
  if (!file) fail_to_read(path);
  std::ostringstream bytes;
  bytes << file.rdbuf();
  return std::move(bytes).str();
}

AtomicFile::AtomicFile(Path path)
    : path_(std::move(path)),
      temporary_(hidden_beside(path_, fmt::format("{}.partial", getpid()))),
      descriptor_(open(temporary_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) {
  if (descriptor_ < 0) fail_to_write(path_);
}

AtomicFile::~AtomicFile() {
  close(descriptor_);
  unlink(temporary_.c_str());
}

void AtomicFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(descriptor_, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) fail_to_write(path_);
    if (written > 0) bytes.remove_prefix(written);
  }
}

void AtomicFile::commit() {
  if (fsync(descriptor_) != 0) fail_to_write(path_);
  rename_durably(temporary_, path_);
}

void write_file(const Path& path, std::string_view bytes) {
  AtomicFile file(path);
  file.write(bytes);
  file.commit();
}

AtomicFolder::AtomicFolder(Path path)
    : path_(std::move(path)), temporary_(hidden_beside(path_, "partial")) {
  std::error_code error;
  std::filesystem::remove_all(temporary_, error);
  std::filesystem::create_directories(temporary_, error);
  if (error) throw Error("{}: can't create it: {}", path_.string(), error.message());
}

AtomicFolder::~AtomicFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(temporary_, ignored);
}

void AtomicFolder::commit() {
  const Path replaced = hidden_beside(path_, "replaced");
  std::filesystem::remove_all(replaced);
  if (std::filesystem::exists(path_)) rename_durably(path_, replaced);
  rename_durably(temporary_, path_);
  std::filesystem::remove_all(replaced);
}

}  // namespace ftune
