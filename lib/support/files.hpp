// Files that are read whole, and written whole or not at all.
#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

namespace ftune {

using Path = std::filesystem::path;

// A file's bytes, mapped read-only. Throws InputError if it can't be opened.
class MappedFile {
 public:
  explicit MappedFile(const Path& path);
  MappedFile(MappedFile&& other) noexcept;
  MappedFile& operator=(MappedFile&& other) noexcept;
  ~MappedFile();

  std::string_view bytes() const { return bytes_; }

  // Lets go of the pages of `part`, which were read and won't be needed soon. They stay valid.
  void release(std::string_view part) const;

 private:
  std::string_view bytes_;
};

// Throws InputError if the file can't be read.
std::string read_file(const Path& path);

// Writes a file that appears under its name, synced to disk, only on `commit`.
class AtomicFile {
 public:
  explicit AtomicFile(Path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::string_view bytes);
  void commit();

 private:
  Path path_;
  Path temporary_;
  int descriptor_;
};

void write_file(const Path& path, std::string_view bytes);

// A folder that is filled under a hidden name and appears under its own only on `commit`,
// replacing any that was there.
class AtomicFolder {
 public:
  explicit AtomicFolder(Path path);
  AtomicFolder(const AtomicFolder&) = delete;
  AtomicFolder& operator=(const AtomicFolder&) = delete;
  ~AtomicFolder();

  // Where to write its files.
  const Path& draft() const { return temporary_; }
  void commit();

 private:
  Path path_;
  Path temporary_;
};

// What errno says, as in "No space left on device".
std::string last_system_error();

}  // namespace ftune
