#include "hub/loose_files.hpp"

#include <array>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>

#include "hub/cache.hpp"
#include "hub/client.hpp"
#include "hub/download.hpp"
#include "hub/names.hpp"
#include "hub/settings.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace hub {
namespace {

constexpr std::string_view kDatasetPrefix = "datasets--";

// datasets--OWNER--NAME/snapshots/COMMIT
struct Snapshot {
  Path folder;

  Path repository_folder() const { return folder.parent_path().parent_path(); }
  std::string commit() const { return folder.filename().string(); }
  std::string id() const {
    std::string name = repository_folder().filename().string().substr(kDatasetPrefix.size());
    if (const std::size_t at = name.find("--"); at != std::string::npos) name.replace(at, 2, "/");
    return name;
  }
};

std::optional<Snapshot> snapshot_around(const Path& file) {
  for (Path folder = file.parent_path(); folder.has_relative_path();
       folder = folder.parent_path()) {
    const Path above = folder.parent_path();
    if (above.filename() == "snapshots" &&
        above.parent_path().filename().string().starts_with(kDatasetPrefix))
      return Snapshot{folder};
  }
  return std::nullopt;
}

// The only links in a snapshot are those from its files to its repository's blobs.
bool has_stray_link(const Snapshot& snapshot, const Path& inside) {
  Path path = snapshot.folder;
  for (const Path& step : inside) {
    path /= step;
    if (std::error_code ignored; !is_symlink(path, ignored)) continue;
    const Path target = (path.parent_path() / read_symlink(path)).lexically_normal();
    if (target.parent_path() != snapshot.repository_folder() / "blobs") return true;
  }
  return false;
}

void download_loose_file(const Snapshot& snapshot, const std::string& name) {
  const Settings settings = read_settings();
  const std::string id = snapshot.id();
  if (!is_repository_id(id) || !is_sha1(snapshot.commit())) return;
  const Cache cache(settings.cache, id, RepositoryKind::dataset);
  if (std::error_code ignored;
      !equivalent(cache.snapshot(snapshot.commit()), snapshot.folder, ignored))
    return;
  if (!settings.offline_variable.empty()) {
    throw InputError("{:.300} of {} is not in {}. Unset {} to download it", printable(name), id,
                     settings.cache.string(), settings.offline_variable);
  }
  static std::once_flag announced;
  std::call_once(announced, [&] { log::info("Downloading the files that {}'s rows name", id); });

  // Neighbouring rows often name one file.
  static std::array<std::mutex, 64> turns;
  const std::scoped_lock turn(turns.at(std::hash<std::string>()(name) % turns.size()));
  thread_local std::map<std::string, Client> clients;  // Each keeps its connection.
  Client& client = clients.try_emplace(id, settings, id, RepositoryKind::dataset).first->second;
  fetch_files(client, cache, snapshot.commit(), {name}, /*shows_progress=*/false);
}

Path locate_in(const Snapshot& snapshot, const Path& folder, const std::string& name) {
  Path path = (folder / name).lexically_normal();
  const Path inside = path.lexically_relative(snapshot.folder);
  if (Path(name).is_absolute() || !stays_inside(inside.string()) ||
      has_stray_link(snapshot, inside)) {
    throw InputError(
        "the row names {:.300}, and a data set from the Hub can't name a file outside itself",
        printable(name));
  }
  if (std::error_code error; !exists(path, error) && !error)
    download_loose_file(snapshot, inside.string());
  return path;
}

}  // namespace
}  // namespace hub

Path locate_loose_file(const Path& data_file, const std::string& name) {
  const Path file = std::filesystem::absolute(data_file);
  const Path normal = file.lexically_normal();
  const std::optional<hub::Snapshot> snapshot = hub::snapshot_around(normal);
  if (!snapshot) return file.parent_path() / name;
  try {
    return hub::locate_in(*snapshot, normal.parent_path(), name);
  } catch (const std::filesystem::filesystem_error& error) {
    throw Error("{}: can't keep a file of {} there: {}. HF_HOME moves the cache",
                error.path1().string(), snapshot->id(), error.code().message());
  }
}

}  // namespace ftune
