#pragma once

#include <span>
#include <string>

#include "support/files.hpp"

namespace ftune {

// A file's text as UTF-8, whether it is stored so, as UTF-16, or with gzip; a Parquet file's rows
// as JSONL. Throws InputError for a file that is plainly something else, or damaged. Single bad
// bytes are left for rows to report.
MappedFile open_text(const Path& path, std::span<const std::string> binary_columns = {});

}  // namespace ftune
