#pragma once

#include <string>
#include <vector>

#include "hub/cache.hpp"
#include "hub/client.hpp"

namespace ftune::hub {

// Brings those of a commit's `paths` into its snapshot that aren't there, in their order. A file
// appears only once it is whole and has the right hash; a broken download goes on where it stopped.
void fetch_files(Client& client, const Cache& cache, const std::string& commit,
                 const std::vector<std::string>& paths, bool shows_progress = true);

}  // namespace ftune::hub
