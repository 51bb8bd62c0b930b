#include "data/files/parquet.hpp"

#include <cstdlib>
#include <optional>
#include <sstream>
#include <string>
#include <system_error>
#include <vector>

#include <unistd.h>

#include "data/files/spool.hpp"
#include "data/json_text.hpp"
#include "support/child.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

std::optional<Path> find_converter() {
  std::error_code ignored;
  const Path own_folder = std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path();
  const char* search_path = std::getenv("PATH");
  std::istringstream folders(own_folder.string() + ":" +
                             (search_path == nullptr ? "" : search_path));
  for (std::string folder; std::getline(folders, folder, ':');) {
    Path program = Path(folder) / "ftune-parquet";
    if (program.is_absolute() && access(program.c_str(), X_OK) == 0) return program;
  }
  return std::nullopt;
}

}  // namespace

bool can_read_parquet() { return find_converter().has_value(); }

MappedFile parquet_as_jsonl(const Path& path, std::span<const std::string> binary_columns) {
  const std::optional<Path> converter = find_converter();
  if (!converter) {
    throw InputError(
        "{}: this is a Parquet file, and ftune-parquet, which reads those, is neither beside ftune "
        "nor on the PATH. Build ftune with pyarrow installed, or convert the file to JSONL",
        path.string());
  }
  std::vector<std::string> command{converter->string(), path.string()};
  command.insert(command.end(), binary_columns.begin(), binary_columns.end());
  Spool rows;
  Spool errors;
  if (!run_program(command, rows.descriptor(), errors.descriptor())) {
    const MappedFile reason = errors.map();
    throw InputError("{}: can't read it as Parquet: {}", path.string(),
                     reason.bytes().empty() ? "ftune-parquet was stopped" : trim(reason.bytes()));
  }
  return rows.map();
}

}  // namespace ftune
