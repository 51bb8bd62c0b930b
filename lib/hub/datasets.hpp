// From a data set's name to its files.
#pragma once

#include <string>
#include <vector>

#include "hub/splits.hpp"
#include "support/files.hpp"

namespace ftune {

// The files of a folder that hold `wanted`. Throws InputError if there are none.
std::vector<Path> find_data_files(const Path& folder, const DataSelection& wanted);

// The same for a data set on the Hub. Only those files are fetched, into the cache that Hugging
// Face's libraries share. Throws as `locate_model` does, and before the download if they are
// Parquet and that is of no use.
std::vector<Path> fetch_data_files(const std::string& id, const std::string& revision,
                                   const DataSelection& wanted, bool reads_parquet);

}  // namespace ftune
