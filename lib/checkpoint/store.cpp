#include "checkpoint/store.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <limits>
#include <memory>
#include <ranges>
#include <set>
#include <string>

#include "checkpoint/manifest.hpp"
#include "checkpoint/record.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "weights/safetensors.hpp"

namespace ftune {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kPrefix = "step_";

// Out of sight first, so that a kill never leaves half a checkpoint under a checkpoint's name.
void remove_checkpoint(const Path& checkpoint) {
  const Path hidden =
      checkpoint.parent_path() / fmt::format(".{}.removed", checkpoint.filename().string());
  fs::rename(checkpoint, hidden);
  fs::remove_all(hidden);
}

double val_loss_of(const Path& checkpoint) {
  constexpr double kWorst = std::numeric_limits<double>::infinity();
  try {
    return read_record(checkpoint).val_loss.value_or(kWorst);
  } catch (const InputError&) {
    return kWorst;
  }
}

}  // namespace

Path CheckpointStore::path_of(std::int64_t step) const {
  return folder_ / fmt::format("{}{:06}", kPrefix, step);
}

std::map<std::int64_t, Path> CheckpointStore::list() const {
  std::map<std::int64_t, Path> found;
  std::error_code no_folder;
  for (const Path& path : fs::directory_iterator(folder_, no_folder)) {
    const std::string name = path.filename();
    std::int64_t step = 0;
    if (name.starts_with(kPrefix))
      std::from_chars(&name[kPrefix.size()], name.data() + name.size(), step);
    if (path == path_of(step)) found.emplace(step, path);
  }
  return found;
}

std::optional<Path> CheckpointStore::newest_whole() const {
  const auto all = list();
  for (const auto& [step, path] : std::views::reverse(all)) {
    const std::optional<std::string> damage = find_damage(path);
    if (!damage) return path;
    log::warn("{} is damaged, so it is passed over: {}", path.string(), *damage);
  }
  if (all.empty()) return std::nullopt;
  throw InputError(
      "{}: every checkpoint is damaged. Copy one again, or start afresh with --overwrite",
      folder_.string());
}

void CheckpointStore::prune(std::int64_t count) const {
  const auto all = list();
  Path best;
  double lowest = std::numeric_limits<double>::infinity();
  for (const auto& [step, path] : all) {
    if (const double loss = val_loss_of(path); loss < lowest) {
      lowest = loss;
      best = path;
    }
  }
  for (const auto& [step, path] : all | std::views::reverse | std::views::drop(count)) {
    if (path != best) remove_checkpoint(path);
  }
}

void CheckpointStore::rewind_to(std::int64_t step) const {
  fs::create_directories(folder_);
  for (const Path& path : fs::directory_iterator(folder_)) {
    if (path.filename().string().starts_with(fmt::format(".{}", kPrefix))) fs::remove_all(path);
  }
  for (const auto& [later, path] : list()) {
    if (later <= step) continue;
    if (step > 0 && find_damage(path)) {
      const Path aside = Path(path) += ".damaged";
      fs::remove_all(aside);
      fs::rename(path, aside);
    } else {
      remove_checkpoint(path);
    }
  }
}

void require_whole(const Path& checkpoint) {
  if (const auto damage = find_damage(checkpoint)) {
    throw InputError(
        "{} is damaged: {}. Name the run's folder instead, to use its newest whole checkpoint",
        checkpoint.string(), *damage);
  }
}

OutputFolder model_in(const Path& checkpoint) {
  constexpr std::array kState{kManifestFile, kRecordFile,    kRecipeFile,    kMetricsFile,
                              kProbeFile,    kOptimizerFile, kReferenceFile, kRolloutsFile};
  std::set<Path> paths;
  for (const Path& path : fs::directory_iterator(checkpoint)) paths.insert(whole_of(path));
  OutputFolder files;
  for (const Path& path : paths) {
    if (std::ranges::count(kState, path.filename().string()) > 0) continue;
    OutputFile& file = files.emplace_back(path.filename());
    if (exists(path)) {
      file.text = read_file(path);
      continue;
    }
    const auto parts = std::make_shared<TensorFiles>(path);
    for (const std::string& name : parts->names())
      file.tensors.push_back({name, parts->outline(name), [=] { return parts->view(name); }});
  }
  return files;
}

OutputFile state_file(std::string_view name, std::span<const NamedTensor> state) {
  OutputFile file{.name = std::string(name)};
  for (const NamedTensor& each : state)
    file.tensors.push_back({.name = each.name, .tensor = each.tensor, .shard = each.shard});
  return file;
}

void restore_state(const Path& file, std::span<const NamedTensor> state) {
  const TensorFiles stored(file);
  for (const auto& [name, tensor, shard] : state) {
    const Tensor source = stored.contains(name) ? stored.outline(name) : Tensor();
    if (!source.defined() || source.sizes().vec() != whole_shape(tensor, shard) ||
        source.dtype() != tensor.dtype()) {
      throw InputError("{}: it has no {} that fits this run. Resume with the run's own settings",
                       file.string(), name);
    }
    tensor.copy_(shard ? stored.view(name, {shard->first, tensor.size(0)}) : stored.view(name));
    stored.release(name);
  }
}

}  // namespace ftune
