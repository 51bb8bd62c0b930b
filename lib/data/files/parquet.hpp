// Parquet is read by the program ftune-parquet, which lies beside this one or on the PATH.
#pragma once

#include <span>
#include <string>

#include "support/files.hpp"

namespace ftune {

bool can_read_parquet();

// The file's rows as JSONL. Throws InputError if it is damaged, or if that program is missing.
// Bytes become {"binary": true}, which in `binary_columns` also has them under "base64". In
// other columns, it has "picture" if they are one.
MappedFile parquet_as_jsonl(const Path& path, std::span<const std::string> binary_columns);

}  // namespace ftune
