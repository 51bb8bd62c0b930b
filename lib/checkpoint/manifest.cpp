#include "checkpoint/manifest.hpp"

#include <algorithm>
#include <future>
#include <utility>

#include "support/error.hpp"
#include "support/hash.hpp"
#include "support/json.hpp"

namespace ftune {
namespace {

std::string sealed(Json manifest) {
  manifest.erase("sha256");
  const std::string hash = Hash().add(manifest.dump(2)).hex();
  manifest["sha256"] = hash;
  return manifest.dump(2) + '\n';
}

}  // namespace

std::string manifest_text(const std::vector<ManifestEntry>& entries) {
  Json manifest{{"format_version", kCheckpointVersion}};
  for (const auto& [name, bytes, sha256] : entries) {
    manifest["files"][name] = {{"bytes", bytes}, {"sha256", sha256}};
  }
  return sealed(manifest);
}

std::optional<Manifest> read_manifest(const Path& checkpoint) {
  if (!is_regular_file(checkpoint / kManifestFile)) return std::nullopt;
  const std::string text = read_file(checkpoint / kManifestFile);
  const Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!json.is_object() || sealed(json) != text) return std::nullopt;
  try {
    Manifest manifest{.version = json.at("format_version")};
    if (manifest.version > kCheckpointVersion) return manifest;
    for (const auto& [name, entry] : json.at("files").items()) {
      if (Path(name).filename() != name) return std::nullopt;
      manifest.entries.push_back({name, entry.at("bytes"), entry.at("sha256")});
    }
    return manifest;
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

bool is_as_written(const Path& checkpoint) {
  const std::optional<Manifest> manifest = read_manifest(checkpoint);
  if (!manifest || is_symlink(checkpoint)) return false;
  for (const Path& file : std::filesystem::directory_iterator(checkpoint)) {
    if (file.filename() == kManifestFile) continue;
    const auto entry =
        std::ranges::find(manifest->entries, file.filename().string(), &ManifestEntry::name);
    if (entry == manifest->entries.end() || !is_regular_file(file) ||
        std::cmp_not_equal(file_size(file), entry->bytes) ||
        (file.extension() != ".safetensors" && hash_file(file) != entry->sha256))
      return false;
  }
  return true;
}

std::optional<std::string> find_damage(const Path& checkpoint) {
  if (!is_regular_file(checkpoint / kManifestFile))
    return fmt::format("{} is missing", kManifestFile);
  const std::optional<Manifest> manifest = read_manifest(checkpoint);
  if (!manifest) return fmt::format("{} has changed", kManifestFile);
  if (manifest->version > kCheckpointVersion) {
    throw InputError(
        "{}: its format is version {}, and this ftune reads up to version {}. Use a newer ftune",
        checkpoint.string(), manifest->version, kCheckpointVersion);
  }

  std::vector<Path> files;
  for (const auto& [name, bytes, sha256] : manifest->entries) {
    const Path& file = files.emplace_back(checkpoint / name);
    if (!is_regular_file(file)) return fmt::format("{} is missing", name);
    if (std::cmp_not_equal(file_size(file), bytes))
      return fmt::format("{} has {} bytes instead of {}", name, file_size(file), bytes);
  }
  const std::vector<std::string> hashes = hash_files(files);
  for (auto hash = hashes.begin(); const ManifestEntry& entry : manifest->entries) {
    if (*hash++ != entry.sha256) return fmt::format("{} has changed", entry.name);
  }
  return std::nullopt;
}

std::vector<std::string> hash_files(const std::vector<Path>& files) {
  constexpr std::size_t kAtOnce = 4;
  std::vector<std::future<std::string>> pending;
  std::vector<std::string> hashes;
  while (hashes.size() < files.size()) {
    if (pending.size() < files.size() && pending.size() < hashes.size() + kAtOnce) {
      pending.push_back(std::async(std::launch::async, hash_file, files[pending.size()]));
    } else {
      hashes.push_back(pending[hashes.size()].get());
    }
  }
  return hashes;
}

}  // namespace ftune
