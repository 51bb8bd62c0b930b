#include "report/run_files.hpp"

#include <fstream>
#include <string_view>

namespace ftune {
namespace {

// Whether `file` has something in it, and doesn't open with `start` and soon have `mark`.
bool opens_otherwise(const Path& file, std::string_view start, std::string_view mark) {
  if (!exists(file)) return false;
  if (!is_regular_file(file)) return true;
  std::string head(512, '\0');
  std::ifstream stream(file, std::ios::binary);
  if (!stream) return true;
  head.resize(stream.read(head.data(), std::ssize(head)).gcount());
  return !head.empty() && (!head.starts_with(start) || head.find(mark) == std::string::npos);
}

}  // namespace

bool RunFiles::is_foreign(const Path& file) const {
  if (is_symlink(file)) return true;
  if (file == metrics()) return opens_otherwise(file, R"({"step":)", R"("peak_memory_bytes":)");
  if (file == completions() || file == replies())
    return opens_otherwise(file, R"({"step":)", R"(,"source":)");
  if (file == summary()) return opens_otherwise(file, "{\n  \"state\":", R"("base_model":)");
  if (file == checks()) return opens_otherwise(file, R"({"reload":)", R"("result":)");
  if (file == wandb_id()) return exists(file) && !exists(metrics());
  return is_other_than_report(file);
}

bool is_other_than_report(const Path& file) {
  return opens_otherwise(file, "<!doctype html>", "<title>ftune report</title>");
}

}  // namespace ftune
