#include "rewards/trust.hpp"

#include <algorithm>
#include <fstream>
#include <string>

#include <fmt/ranges.h>
#include <sys/stat.h>
#include <unistd.h>

#include "recipe/scalars.hpp"
#include "rewards/command.hpp"
#include "support/cache_folder.hpp"
#include "support/error.hpp"
#include "support/hash.hpp"
#include "support/log.hpp"

namespace ftune {
namespace {

// All that the recipe says about what runs. Empty if that is ftune's own code alone.
std::string describe_program(const ProgramRecipe& program) {
  std::vector<std::string> parts;
  parts.reserve(program.run.size());
  for (const std::string& word : program.run) parts.push_back(recipe::quote(word));
  if (!program.file.empty()) {
    parts.push_back(fmt::format("the function {} of {}", recipe::quote(program.function),
                                recipe::quote(program.file.string())));
  }
  if (program.python) parts.push_back("in the Python " + recipe::quote(*program.python));
  return fmt::to_string(fmt::join(parts, " "));
}

// Holds an empty file for each version of the program's files that has run. Accounts may share a
// cache, so each has its own.
Path folder_of(const std::string& description) {
  return cache_folder() / "trusted" /
         fmt::format("{}-{}", geteuid(), Hash().add(description).hex());
}

std::string version_of(const ProgramRecipe& program) {
  Hash version;
  for (const Path& file : program_files(program)) version.add(hash_file(file));
  return version.hex();
}

bool is_ours(const Path& path) {
  struct stat status{};
  return lstat(path.c_str(), &status) == 0 && status.st_uid == geteuid();
}

// Why the program is not trusted; empty if it is. A stranger's variables are never read.
std::string_view doubt_about(const ProgramRecipe& program, const std::string& description) {
  const Path folder = folder_of(description);
  if (!is_ours(folder)) return "this account has never run it";
  if (!is_ours(folder / version_of(program))) return "its files differ from those that ran here";
  return {};
}

}  // namespace

void require_trusted(std::span<const RewardRecipe> listed, std::span<const ProgramRecipe> tools) {
  std::string doubts;
  const auto examine = [&](const ProgramRecipe& program, const std::string& label) {
    const std::string description = describe_program(program);
    const std::string_view doubt = description.empty() ? "" : doubt_about(program, description);
    if (!doubt.empty()) doubts += fmt::format("  {}: {}: {}\n", label, description, doubt);
  };
  for (const RewardRecipe& each : listed) examine(each, "reward " + each.name);
  for (const ProgramRecipe& tool : tools) examine(tool, "tool");
  if (doubts.empty()) return;
  throw InputError(
      "the checkpoint's recipe names code, which would run with all of your rights:\n{}If you "
      "trust it, pass --trust_code",
      doubts);
}

bool is_trusted(std::span<const ProgramRecipe> programs) {
  return std::ranges::all_of(programs, [](const ProgramRecipe& program) {
    return doubt_about(program, describe_program(program)).empty();
  });
}

void record_as_trusted(const ProgramRecipe& program) {
  const std::string description = describe_program(program);
  if (description.empty()) return;
  try {
    const Path folder = folder_of(description);
    create_directories(folder);
    if (!std::ofstream(folder / version_of(program))) {
      throw Error("{}: {}", folder.string(), last_system_error());
    }
  } catch (const std::runtime_error& error) {
    log::warn(
        "can't note that {} ran, so resume and verify will need --trust_code; "
        "FTUNE_CACHE moves the record: {}",
        description, error.what());
  }
}

std::vector<Path> program_files(const ProgramRecipe& program) {
  std::vector<Path> files;
  if (program.python && Path(*program.python).has_parent_path())
    files.emplace_back(*program.python);
  const rewards::Command command(program, "run");
  for (const auto& [word, file] : command.files()) files.push_back(absolute(file));
  return files;
}

}  // namespace ftune
