#include "hub/hub.hpp"

#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "hub/cache.hpp"
#include "hub/client.hpp"
#include "hub/download.hpp"
#include "hub/names.hpp"
#include "hub/selection.hpp"
#include "hub/settings.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace hub {
namespace {

namespace fs = std::filesystem;

// One revision of one model. The Hub is asked about it once, so that the config, the tokenizer and
// the weights of a run come from the same commit.
class Model {
 public:
  Model(const std::string& name, std::string revision)
      : settings_(read_settings()),
        client_(settings_, name),
        cache_(settings_.cache, name),
        revision_(std::move(revision)) {}

  Path locate(ModelFiles wanted) {
    if (!listing_) {
      const std::optional<Path> cached = find_in_cache(wanted);
      if (!settings_.offline_variable.empty()) return require(cached);
      if (!cached) {
        listing_ = client_.list(commit_in_use_.value_or(revision_), Patience::retry);
      } else if (commit_in_use_ || !try_listing()) {
        commit_in_use_ = cached->filename().string();
        return *cached;
      }
    }
    return fetch(listing_.value(), wanted);
  }

 private:
  std::optional<Path> find_in_cache(ModelFiles wanted) const {
    const auto cached = cache_.list(commit_in_use_.value_or(revision_));
    if (!cached || !will_do(cache_.snapshot(cached->commit), *cached, wanted)) return std::nullopt;
    return cache_.snapshot(cached->commit);
  }

  Path require(const std::optional<Path>& cached) const {
    if (cached) return *cached;
    throw InputError(
        "{} is not a folder, and its revision {} is not in {}, or not whole. Unset {} to download "
        "it",
        client_.repository(), revision_, settings_.cache.string(), settings_.offline_variable);
  }

  // With a copy at hand, a slow or absent Hub isn't worth waiting for.
  bool try_listing() {
    try {
      listing_ = client_.list(revision_, Patience::one_quick_try);
      return true;
    } catch (const Error& error) {
      log::warn("using the cached copy of {}, which may be out of date ({})", client_.repository(),
                error.what());
      return false;
    }
  }

  Path fetch(const Listing& listing, ModelFiles wanted) {
    Path snapshot = cache_.snapshot(listing.commit);
    fetch_files(client_, cache_, listing.commit,
                select_files(client_.repository(), listing, wanted));
    fetch_files(client_, cache_, listing.commit, select_shards(snapshot, listing, wanted));
    cache_.remember(revision_, listing.commit);
    return snapshot;
  }

  Settings settings_;
  Client client_;
  Cache cache_;
  std::string revision_;
  std::optional<Listing> listing_;            // Once the Hub has answered.
  std::optional<std::string> commit_in_use_;  // Once the cache has stood in for it.
};

// ` Did you mean "models/llama"?` if a folder beside `path` is spelled much like it.
std::string similar_folder(const Path& path) {
  std::vector<std::string> folders;
  std::error_code ignored;
  const Path parent = path.parent_path();
  for (const auto& entry : fs::directory_iterator(parent.empty() ? "." : parent, ignored)) {
    if (entry.is_directory(ignored)) folders.push_back(entry.path().filename().string());
  }
  return did_you_mean(path.filename().string(), folders);
}

void check_names(const std::string& name, const std::string& revision) {
  if (std::error_code ignored; fs::exists(name, ignored)) {
    throw InputError("{}: this is a file; expected a model's folder, with its config.json", name);
  }
  if (name.find("://") != std::string::npos) {
    throw InputError("{}: this is an address; expected a Hub id such as Qwen/Qwen3-4B", name);
  }
  if (!is_repository_id(name)) {
    throw InputError("{}: there is no such folder, and it is not a Hub id such as Qwen/Qwen3-4B.{}",
                     name, similar_folder(name));
  }
  if (!stays_inside(revision)) {
    throw InputError("{}: the revision is \"{}\"; expected a branch, a tag or a commit", name,
                     revision);
  }
}

}  // namespace
}  // namespace hub

Path locate_model(const std::string& name, const std::string& revision, ModelFiles wanted) {
  if (std::error_code ignored; std::filesystem::is_directory(name, ignored)) return name;
  hub::check_names(name, revision);

  static std::mutex mutex;
  static std::map<std::pair<std::string, std::string>, hub::Model> models;
  const std::scoped_lock lock(mutex);
  try {
    return models.try_emplace({name, revision}, name, revision).first->second.locate(wanted);
  } catch (const std::filesystem::filesystem_error& error) {
    throw Error("{}: can't keep {} there: {}. HF_HOME moves the cache", error.path1().string(),
                name, error.code().message());
  }
}

}  // namespace ftune
