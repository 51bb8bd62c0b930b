#include "stages/run_folder.hpp"

#include <algorithm>
#include <system_error>

#include <unistd.h>

#include "recipe/load.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

namespace fs = std::filesystem;

bool is_within(const Path& path, const Path& folder) {
  const Path inner = fs::weakly_canonical(path);
  const Path outer = fs::weakly_canonical(folder);
  return std::ranges::mismatch(outer, inner).in1 == outer.end();
}

}  // namespace

bool RunFolder::holds_run() const {
  return exists(recipe()) || exists(metrics()) || exists(final());
}

void RunFolder::check(const Recipe& run, EarlierRun earlier) const {
  Path existing = fs::absolute(path_);
  for (std::error_code error; !exists(existing, error);) existing = existing.parent_path();
  if (!is_directory(existing) || access(existing.c_str(), W_OK) != 0) {
    throw InputError("output_dir: {} is not a folder that can be written to. Choose another",
                     existing.string());
  }
  if (holds_run() && earlier == EarlierRun::refuse) {
    throw InputError(
        "output_dir: {} holds an earlier run. Pass --overwrite to replace it, or choose "
        "another folder",
        path_.string());
  }
  if (is_within(run.model.name, final()) ||
      (run.model.adapter && is_within(*run.model.adapter, final()))) {
    throw InputError(
        "output_dir: this run starts from {}, which it would replace. Choose another "
        "folder",
        final().string());
  }
}

void RunFolder::start(const Recipe& run) const {
  fs::create_directories(path_);
  fs::remove_all(final());
  fs::remove(metrics());
  write_file(recipe(), to_yaml(run));
}

Trained find_trained(const Path& folder) {
  if (!is_directory(folder)) throw InputError("--ckpt: there is no folder {}", folder.string());
  const Path path = fs::canonical(folder);
  const RunFolder run(path.filename() == "final" ? path.parent_path() : path);
  if (!exists(run.recipe())) return {.model = path};
  if (!exists(run.final())) {
    throw InputError("--ckpt: the run in {} has not finished, so it has no final/",
                     folder.string());
  }
  return {run.final(), run.recipe()};
}

}  // namespace ftune
