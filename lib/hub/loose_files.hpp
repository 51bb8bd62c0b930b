// Files that a data set's rows name, such as pictures.
#pragma once

#include <string>

#include "support/files.hpp"

namespace ftune {

// The absolute path of `name`, which starts at the folder of `data_file`. If that is in the Hub's
// cache, the file is downloaded when it is missing, and a name that leads out of the data set is an
// InputError. It may be called from several threads at once.
Path locate_loose_file(const Path& data_file, const std::string& name);

}  // namespace ftune
