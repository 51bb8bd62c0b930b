#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "report/run_files.hpp"

namespace ftune {

// What ftune wrote of a run's recipe.yaml and its results, final/ and best/. Users edit those and
// add to them, so nothing there is removed unless it is listed and unchanged. A file is listed
// before it appears, so a kill at any moment leaves the list true.
class Inventory {
 public:
  // Only reads.
  explicit Inventory(RunFiles run);

  // Whether `file` is as ftune wrote it.
  bool wrote(const Path& file) const { return matches(name_of(file), file); }
  void write(const Path& file, std::string_view text);

  // Whether ftune wrote a result under that name, in this run or an earlier one.
  bool lists(const Path& result) const;
  // Whether all its files are still there, and its weights unchanged.
  bool is_whole(const Path& result) const;
  // The step of this run that it holds, or 0.
  std::int64_t step_of(const Path& result) const;

  // Where a result is written, before `replace` gives it its name.
  static Path draft_of(const Path& result);
  // The user's files stay in the result. Without a draft, they are all that is left of it.
  void replace(const Path& result, std::int64_t step);

  // Completes what a kill interrupted. Results from beyond `step` stay, but are no longer this
  // run's.
  void rewind_to(std::int64_t step);

 private:
  std::string name_of(const Path& path) const;
  bool matches(const std::string& name, const Path& file) const;
  bool read_list();
  void take_stock();
  void take_stock_of(const Path& result, const std::optional<Path>& checkpoint);
  void clear_out_earlier(const Path& result);
  void save() const;

  RunFiles run_;
  // Fingerprints, by path within the run. A file has two while it is being replaced.
  std::map<std::string, std::set<std::string>> files_;
  std::map<std::string, std::int64_t> steps_;
};

}  // namespace ftune
