#include "checkpoint/store.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <memory>
#include <ranges>
#include <set>
#include <string>
#include <utility>

#include "checkpoint/manifest.hpp"
#include "checkpoint/record.hpp"
#include "support/error.hpp"
#include "support/litter.hpp"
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

bool was_only_the_best(const Path& checkpoint) {
  try {
    return read_record(checkpoint).only_as_best;
  } catch (const InputError&) {
    return false;
  }
}

void remove_litter(const Path& folder) {
  std::error_code no_folder;
  for (const Path& path : fs::directory_iterator(folder, no_folder)) {
    const Path ending = path.extension();
    if (path.filename().string().starts_with(fmt::format(".{}", kPrefix)) &&
        (ending == ".partial" || ending == ".replaced" || ending == ".removed"))
      fs::remove_all(path);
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

void CheckpointStore::prune(const Retention& retention) const {
  const auto all = list();
  std::int64_t counted = 0;
  bool has_sound = false;
  for (const auto& [step, path] : std::views::reverse(all)) {
    const bool is_sound = step <= retention.sound_step && !std::exchange(has_sound, true);
    const bool is_recent =
        !was_only_the_best(path) && ++counted <= retention.keep_last.value_or(std::ssize(all));
    if (is_sound || is_recent || step == retention.best_step || step == all.rbegin()->first)
      continue;
    if (is_as_written(path)) remove_checkpoint(path);
  }
  if (!exists(replaced())) return;
  for (const auto& [step, path] : CheckpointStore(replaced()).list()) {
    if (is_as_written(path)) remove_checkpoint(path);
  }
  if (is_directory(replaced()) && is_empty(replaced())) fs::remove(replaced());
}

void CheckpointStore::rewind_to(std::int64_t step) const {
  fs::create_directories(folder_);
  remove_litter(folder_);
  remove_litter(replaced());
  // The newest first, so that a kill leaves a run that has only lost its end.
  const auto all = list();
  for (const auto& [later, path] : std::views::reverse(all)) {
    if (later <= step) break;
    if (step > 0 && find_damage(path)) {
      fs::rename(path, unused_name(path, ".damaged"));
    } else if (!is_as_written(path)) {
      set_aside(path);
    } else {
      const Path waiting = replaced() / path.filename();
      if (is_as_written(waiting)) remove_checkpoint(waiting);
      fs::create_directories(replaced());
      fs::rename(path, unused_name(waiting, ""));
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
  constexpr std::array kState{kRecordFile,    kRecipeFile,    kMetricsFile, kProbeFile,
                              kOptimizerFile, kReferenceFile, kRolloutsFile};
  std::set<Path> paths;
  const Manifest manifest = read_manifest(checkpoint).value();
  for (const ManifestEntry& entry : manifest.entries)
    paths.insert(whole_of(checkpoint / entry.name));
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
      file.tensors.push_back({name, parts->meta_tensor(name), [=] { return parts->view(name); }});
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
  // Moments may be in either type, whichever the run has now.
  const auto converts = [](const Tensor& numbers) {
    return numbers.scalar_type() == at::kFloat || numbers.scalar_type() == at::kBFloat16;
  };
  bool narrows = false;
  for (const auto& [name, tensor, shard] : state) {
    const Tensor source = stored.contains(name) ? stored.meta_tensor(name) : Tensor();
    if (!source.defined() || source.sizes().vec() != whole_shape(tensor, shard) ||
        (source.dtype() != tensor.dtype() && !(converts(source) && converts(tensor)))) {
      throw InputError("{}: it has no {} that fits this run. Resume with the run's own settings",
                       file.string(), name);
    }
    tensor.copy_(shard ? stored.view(name, {shard->first, tensor.size(0)}) : stored.view(name));
    stored.release(name);
    narrows = narrows || tensor.element_size() < source.element_size();
  }
  if (narrows) {
    log::warn(
        "the checkpoint's fp32 moments are rounded to bf16. To keep them as they are, pass "
        "--optimizer.state_precision fp32");
  }
}

}  // namespace ftune
