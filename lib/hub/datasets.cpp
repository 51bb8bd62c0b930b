#include "hub/datasets.hpp"

#include <algorithm>
#include <filesystem>
#include <optional>

#include "hub/cache.hpp"
#include "hub/card.hpp"
#include "hub/client.hpp"
#include "hub/download.hpp"
#include "hub/names.hpp"
#include "hub/settings.hpp"
#include "support/error.hpp"
#include "support/log.hpp"

namespace ftune {
namespace hub {
namespace {

std::vector<Path> join(const Path& folder, const std::vector<std::string>& names) {
  std::vector<Path> paths;
  paths.reserve(names.size());
  for (const std::string& name : names) paths.push_back(folder / name);
  return paths;
}

// Of the `names` in `folder`, only the README need be there yet.
std::vector<std::string> select(const std::string& origin, const Path& folder,
                                const std::set<std::string>& names, const DataSelection& wanted,
                                Unsplit unsplit) {
  const std::string card = names.contains(card_name) ? read_file(folder / card_name) : "";
  if (auto chosen = select_by_card(origin, card, names, wanted, unsplit)) return *std::move(chosen);
  return select_data_files(origin, names, wanted, unsplit);
}

// The files, if the cache has them all. What is in a snapshot may be only some of a split's shards,
// so this goes by the listing that the Hub last gave.
std::optional<std::vector<Path>> find_in_cache(const Cache& cache, const std::string& id,
                                               const std::string& revision,
                                               const DataSelection& wanted) {
  const std::optional<Listing> listing = cache.recall_listing(revision);
  if (!listing) return std::nullopt;
  try {
    const Path snapshot = cache.snapshot(listing->commit);
    std::vector<Path> paths =
        join(snapshot, select(id, snapshot, listing->files, wanted, Unsplit::train));
    if (std::ranges::all_of(paths, [](const Path& path) { return exists(path); })) return paths;
    return std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;  // A later commit may have it.
  }
}

std::vector<Path> fetch(const std::string& id, const std::string& revision,
                        const DataSelection& wanted, bool reads_parquet) {
  const Settings settings = read_settings();
  const Cache cache(settings.cache, id, RepositoryKind::dataset);
  const std::optional<std::vector<Path>> cached = find_in_cache(cache, id, revision, wanted);
  if (!settings.offline_variable.empty()) {
    if (cached) return *cached;
    throw InputError(
        "{} is not a file or a folder, and its split {} or its README is not in {}. Unset {} to "
        "download it",
        id, wanted.split, settings.cache.string(), settings.offline_variable);
  }

  Client client(settings, id, RepositoryKind::dataset);
  Listing listing;
  try {
    listing = client.list(revision, cached ? Patience::one_quick_try : Patience::retry);
  } catch (const Error& error) {
    if (!cached) throw;
    log::warn("using the cached copy of {}, which may be out of date ({})", id, error.what());
    return *cached;
  }
  if (listing.files.contains(card_name)) fetch_files(client, cache, listing.commit, {card_name});
  const Path snapshot = cache.snapshot(listing.commit);
  const auto names = select(id, snapshot, listing.files, wanted, Unsplit::train);
  if (!reads_parquet && kind_by_name(names.front()) == FileKind::parquet) {
    throw InputError(
        "{0} is stored as Parquet, and ftune-parquet, which reads that, is missing. Build ftune "
        "with pyarrow installed, or save the rows as JSONL with Python: "
        "datasets.load_dataset(\"{0}\", {1}split=\"{2}\").to_json(\"{2}.jsonl\")",
        id, wanted.subset ? fmt::format("\"{}\", ", *wanted.subset) : "", wanted.split);
  }
  fetch_files(client, cache, listing.commit, names);
  cache.keep_listing(listing);
  cache.remember(revision, listing.commit);
  return join(snapshot, names);
}

}  // namespace
}  // namespace hub

std::vector<Path> find_data_files(const Path& folder, const DataSelection& wanted) {
  std::set<std::string> names;
  try {
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
      if (!entry.is_directory()) names.insert(entry.path().lexically_relative(folder));
    }
  } catch (const std::filesystem::filesystem_error& error) {
    throw InputError("{}: can't list its files: {}", folder.string(), error.code().message());
  }
  return hub::join(folder, hub::select(folder.string(), folder, names, wanted, Unsplit::any));
}

std::vector<Path> fetch_data_files(const std::string& id, const std::string& revision,
                                   const DataSelection& wanted, bool reads_parquet) {
  if (!hub::is_repository_id(id)) {
    throw InputError("{}: there is no such file or folder, and it is not a Hub id", id);
  }
  if (!hub::stays_inside(revision)) {
    throw InputError("{}: the revision is \"{}\"; expected a branch, a tag or a commit", id,
                     revision);
  }
  try {
    return hub::fetch(id, revision, wanted, reads_parquet);
  } catch (const std::filesystem::filesystem_error& error) {
    throw Error("{}: can't keep {} there: {}. HF_HOME moves the cache", error.path1().string(), id,
                error.code().message());
  }
}

}  // namespace ftune
