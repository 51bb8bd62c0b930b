#include "run/inventory.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include <fmt/format.h>

#include "checkpoint/manifest.hpp"
#include "checkpoint/record.hpp"
#include "checkpoint/store.hpp"
#include "recipe/result_settings.hpp"
#include "report/model_card.hpp"
#include "support/hash.hpp"
#include "support/json.hpp"
#include "support/litter.hpp"
#include "weights/peft.hpp"
#include "weights/safetensors.hpp"

namespace ftune {
namespace {

namespace fs = std::filesystem;

Path list_of(const RunFiles& run) { return run.path() / ".inventory.json"; }

Path hidden(const Path& result, std::string_view suffix) {
  return result.parent_path() / fmt::format(".{}.{}", result.filename().string(), suffix);
}

Path earlier_of(const Path& result) { return hidden(result, "earlier"); }

// Of weights, the size and both ends are enough, and cost no second pass over gigabytes.
std::string fingerprint(std::string_view bytes) {
  constexpr std::size_t kEachEnd = 16 << 20;
  Hash hash;
  hash.add(std::to_string(bytes.size())).add(bytes.substr(0, kEachEnd));
  if (bytes.size() > kEachEnd) hash.add(bytes.substr(std::max(kEachEnd, bytes.size() - kEachEnd)));
  return hash.hex();
}

std::string fingerprint_of(const Path& file) { return fingerprint(MappedFile(file).bytes()); }

std::vector<Path> entries_of(const Path& folder) {
  std::error_code missing;
  return {fs::directory_iterator(folder, missing), fs::directory_iterator()};
}

bool is_there(const Path& path) { return exists(fs::symlink_status(path)); }

}  // namespace

Inventory::Inventory(RunFiles run) : run_(std::move(run)) {
  if (!read_list()) take_stock();
}

bool Inventory::read_list() {
  if (!exists(list_of(run_))) return false;
  try {
    const Json list = Json::parse(read_file(list_of(run_)));
    auto files = list.at("files").get<decltype(files_)>();
    list.at("steps").get_to(steps_);
    files_ = std::move(files);
    return true;
  } catch (const Json::exception&) {
    return false;
  }
}

// A run of format 1 has no list, nor has one that was copied without its hidden files.
void Inventory::take_stock() {
  const CheckpointStore store(run_.checkpoints());
  const auto checkpoints = store.list();
  const bool has_metrics = is_regular_file(run_.metrics()) && !run_.is_foreign(run_.metrics());
  if (exists(run_.final())) {
    const std::string lines = has_metrics ? read_file(run_.metrics()) : "";
    steps_["final"] =
        std::max<std::int64_t>({1, std::ranges::count(lines, '\n'),
                                checkpoints.empty() ? 0 : checkpoints.rbegin()->first});
  }
  const Path last = checkpoints.empty() ? Path() : checkpoints.rbegin()->second;
  if (last.empty() || !read_manifest(last) || !exists(last / kRecipeFile)) {
    if (has_metrics) take_stock_of(run_.final(), std::nullopt);
    return;
  }
  files_[name_of(run_.recipe())] = {fingerprint_of(last / kRecipeFile)};
  take_stock_of(run_.final(), last);
  // Format 1 wrote no best/, and no settings.
  if (!exists(run_.best() / kSettingsFile) || find_damage(last)) return;
  if (const std::optional<BestStep> best = read_record(last).best) {
    steps_["best"] = best->step;
    take_stock_of(run_.best(), store.path_of(best->step));
  }
}

// Its checkpoint has a copy of all but the weights and the card.
void Inventory::take_stock_of(const Path& result, const std::optional<Path>& checkpoint) {
  const bool adapter = exists(checkpoint.value_or(result) / peft::kConfigFile);
  for (const Path& file : entries_of(result)) {
    const std::string name = file.filename();
    const bool is_weights = adapter ? name == peft::kWeightsFile
                                    : name == kModelFile || name == kModelIndexFile ||
                                          name.starts_with("model-0") || name == "config.json";
    if (is_weights && checkpoint) {
      files_[name_of(file)] = {fingerprint_of(file)};
    } else if (checkpoint && is_regular_file(*checkpoint / name)) {
      files_[name_of(file)] = {fingerprint_of(*checkpoint / name)};
    } else if (is_weights || name == kModelCardFile) {
      files_[name_of(file)];  // There is no telling whether it was edited, so it will be kept.
    }
  }
}

std::string Inventory::name_of(const Path& path) const {
  return path.lexically_relative(run_.path());
}

bool Inventory::matches(const std::string& name, const Path& file) const {
  const auto listed = files_.find(name);
  return listed != files_.end() && is_regular_file(fs::symlink_status(file)) &&
         listed->second.contains(fingerprint_of(file));
}

void Inventory::save() const { write_json(list_of(run_), {{"files", files_}, {"steps", steps_}}); }

void Inventory::write(const Path& file, std::string_view text) {
  if (is_there(file) && !wrote(file)) set_aside(file);
  files_[name_of(file)].insert(fingerprint(text));
  save();
  write_file(file, text);
  files_[name_of(file)] = {fingerprint(text)};
  save();
}

bool Inventory::lists(const Path& result) const {
  const std::string start = name_of(result) + '/';
  const auto first = files_.lower_bound(start);
  return first != files_.end() && first->first.starts_with(start);
}

bool Inventory::is_whole(const Path& result) const {
  return exists(result) && std::ranges::all_of(files_, [&](const auto& listed) {
           const Path file = run_.path() / listed.first;
           if (file.parent_path() != result) return true;
           return file.extension() == ".safetensors" ? wrote(file)
                                                     : exists(file) && !is_empty(file);
         });
}

std::int64_t Inventory::step_of(const Path& result) const {
  const auto found = steps_.find(name_of(result));
  return found != steps_.end() && exists(result) ? found->second : 0;
}

Path Inventory::draft_of(const Path& result) { return hidden(result, "new"); }

void Inventory::replace(const Path& result, std::int64_t step) {
  const Path draft = draft_of(result);
  std::map<std::string, std::set<std::string>> written;
  for (const Path& file : entries_of(draft)) {
    const std::string name = name_of(result / file.filename());
    written[name] = {fingerprint_of(file)};
    files_[name].insert(*written[name].begin());
  }
  steps_.erase(name_of(result));
  save();

  if (fs::is_symlink(result) || is_regular_file(result)) set_aside(result);
  if (exists(result)) fs::rename(result, earlier_of(result));
  if (exists(draft)) fs::rename(draft, result);
  clear_out_earlier(result);

  std::erase_if(files_, [&](const auto& listed) {
    return (run_.path() / listed.first).parent_path() == result;
  });
  files_.merge(written);
  steps_[name_of(result)] = step;
  save();
}

void Inventory::clear_out_earlier(const Path& result) {
  for (const Path& entry : entries_of(earlier_of(result))) {
    const Path home = result / entry.filename();
    if (matches(name_of(home), entry)) {
      fs::remove(entry);
      continue;
    }
    fs::create_directories(result);
    // A file of ftune's that was edited describes the earlier weights.
    if (files_.contains(name_of(home)) || is_there(home)) {
      set_aside(home, entry);
    } else {
      fs::rename(entry, home);
    }
  }
  fs::remove(earlier_of(result));
}

void Inventory::rewind_to(std::int64_t step) {
  remove_drafts(list_of(run_));
  for (const Path& result : {run_.final(), run_.best()}) {
    if (exists(earlier_of(result)) && !is_there(result)) fs::rename(earlier_of(result), result);
    clear_out_earlier(result);
    remove_drafts(draft_of(result));
    remove_drafts(result / kModelCardFile);
    fs::remove_all(draft_of(result));
  }
  std::erase_if(steps_, [&](const auto& held) { return held.second > step; });
  save();
}

}  // namespace ftune
