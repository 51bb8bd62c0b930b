// Which of a repository's files ftune needs. Many also hold ONNX, PyTorch and other copies.
#pragma once

#include <string>
#include <vector>

#include "hub/client.hpp"
#include "hub/hub.hpp"

namespace ftune::hub {

// The wanted files but for the shards, which only their index names. Throws InputError if the
// repository is not a model or lacks weights that ftune reads.
std::vector<std::string> select_files(const std::string& repository, const Listing& listing,
                                      ModelFiles wanted);

// The shards, once the files above are in `snapshot`.
std::vector<std::string> select_shards(const Path& snapshot, const Listing& listing,
                                       ModelFiles wanted);

// Whether the files that are in `snapshot` will do, when the Hub can't say what else there is.
bool will_do(const Path& snapshot, const Listing& cached, ModelFiles wanted);

}  // namespace ftune::hub
