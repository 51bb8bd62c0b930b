// report.html: the page in page/, and the runs' data as JSON inside it.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "report/run_files.hpp"

namespace ftune {

// A `live` page reloads itself. Throws InputError for a file that can't be read.
std::string html_report(std::span<const RunFiles> runs, bool live);

// `ftune report`. Without `to`, one run's goes into its folder, and that of several into
// comparison.html. Returns the file.
Path write_report(std::span<const Path> folders, const std::optional<Path>& to);

// `ftune report --json`: a list with each run's state and scores.
std::string json_report(std::span<const Path> folders);

}  // namespace ftune
