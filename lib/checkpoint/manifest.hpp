// manifest.json: the size and hash of every other file of a checkpoint, and a hash of itself.
// docs/checkpoints.md describes the format.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "support/files.hpp"

namespace ftune {

inline constexpr std::string_view kManifestFile = "manifest.json";
inline constexpr int kCheckpointVersion = 2;

struct ManifestEntry {
  std::string name;
  std::int64_t bytes = 0;
  std::string sha256;
};

struct Manifest {
  int version = kCheckpointVersion;
  std::vector<ManifestEntry> entries;
};

std::string manifest_text(const std::vector<ManifestEntry>& entries);

// Nothing if it is missing or has changed. Of a later version, it has no entries.
std::optional<Manifest> read_manifest(const Path& checkpoint);

// Whether the folder holds nothing but what its manifest lists, unedited. Weights are taken by
// their size, so this is quick.
bool is_as_written(const Path& checkpoint);

// What is wrong, if any byte of the checkpoint is changed or missing. Throws InputError if it is
// whole but of a later version.
std::optional<std::string> find_damage(const Path& checkpoint);

// The SHA-256 of each file, several at a time.
std::vector<std::string> hash_files(const std::vector<Path>& files);

}  // namespace ftune
