#pragma once

#include "support/files.hpp"

namespace ftune {

// FTUNE_CACHE, or else ftune's folder in the account's cache. It need not exist yet. Throws Error
// if there is no home folder.
Path cache_folder();

}  // namespace ftune
