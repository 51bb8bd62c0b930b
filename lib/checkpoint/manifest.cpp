#include "checkpoint/manifest.hpp"

#include <future>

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

std::optional<std::string> find_damage(const Path& checkpoint) {
  if (!is_regular_file(checkpoint / kManifestFile))
    return fmt::format("{} is missing", kManifestFile);
  const std::string text = read_file(checkpoint / kManifestFile);
  const Json manifest = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!manifest.is_object() || sealed(manifest) != text)
    return fmt::format("{} has changed", kManifestFile);
  if (manifest.at("format_version") != kCheckpointVersion) {
    throw InputError(
        "{}: its format is version {}, and this ftune reads version {}. Use a newer ftune",
        checkpoint.string(), manifest.at("format_version").dump(), kCheckpointVersion);
  }

  std::vector<Path> files;
  for (const auto& [name, entry] : manifest.at("files").items()) {
    const Path& file = files.emplace_back(checkpoint / name);
    if (!is_regular_file(file)) return fmt::format("{} is missing", name);
    if (file_size(file) != entry.at("bytes")) {
      return fmt::format("{} has {} bytes instead of {}", name, file_size(file),
                         entry.at("bytes").dump());
    }
  }
  const std::vector<std::string> hashes = hash_files(files);
  auto hash = hashes.begin();
  for (const auto& [name, entry] : manifest.at("files").items()) {
    if (*hash++ != entry.at("sha256").get<std::string>())
      return fmt::format("{} has changed", name);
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
