#include "rewards/trust.hpp"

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
std::string describe_program(const RewardRecipe& reward) {
  std::vector<std::string> parts;
  parts.reserve(reward.run.size());
  for (const std::string& word : reward.run) parts.push_back(recipe::quote(word));
  if (reward.type == RewardType::python) {
    parts.push_back(fmt::format("the function {} of {}", recipe::quote(reward.function),
                                recipe::quote(reward.file.string())));
  }
  if (reward.python) parts.push_back("in the Python " + recipe::quote(*reward.python));
  return fmt::to_string(fmt::join(parts, " "));
}

// Holds an empty file for each version of the program's files that has run. Accounts may share a
// cache, so each has its own.
Path folder_of(const std::string& program) {
  return cache_folder() / "trusted" / fmt::format("{}-{}", geteuid(), Hash().add(program).hex());
}

std::string version_of(const RewardRecipe& reward) {
  Hash version;
  for (const Path& file : program_files(reward)) version.add(hash_file(file));
  return version.hex();
}

bool is_ours(const Path& path) {
  struct stat status{};
  return lstat(path.c_str(), &status) == 0 && status.st_uid == geteuid();
}

// Why the program is not trusted; empty if it is. A stranger's variables are never read.
std::string_view doubt_about(const RewardRecipe& reward, const std::string& program) {
  const Path folder = folder_of(program);
  if (!is_ours(folder)) return "this account has never run it";
  if (!is_ours(folder / version_of(reward))) return "its files differ from those that ran here";
  return {};
}

}  // namespace

void require_trusted(std::span<const RewardRecipe> listed) {
  std::string doubts;
  for (const RewardRecipe& reward : listed) {
    const std::string program = describe_program(reward);
    const std::string_view doubt = program.empty() ? "" : doubt_about(reward, program);
    if (!doubt.empty()) doubts += fmt::format("  reward {}: {}: {}\n", reward.name, program, doubt);
  }
  if (doubts.empty()) return;
  throw InputError(
      "the checkpoint's recipe names code, which would run with all of your rights:\n{}If you "
      "trust it, pass --trust_code",
      doubts);
}

void record_as_trusted(const RewardRecipe& reward) {
  const std::string program = describe_program(reward);
  if (program.empty()) return;
  try {
    const Path folder = folder_of(program);
    create_directories(folder);
    if (!std::ofstream(folder / version_of(reward))) {
      throw Error("{}: {}", folder.string(), last_system_error());
    }
  } catch (const std::runtime_error& error) {
    log::warn(
        "reward {}: can't note that its program ran, so resume and verify will need --trust_code; "
        "FTUNE_CACHE moves the record: {}",
        reward.name, error.what());
  }
}

std::vector<Path> program_files(const RewardRecipe& reward) {
  std::vector<Path> files;
  if (reward.python && Path(*reward.python).has_parent_path()) files.emplace_back(*reward.python);
  const rewards::Command command(reward);
  for (const auto& [word, file] : command.files()) files.push_back(absolute(file));
  return files;
}

}  // namespace ftune
