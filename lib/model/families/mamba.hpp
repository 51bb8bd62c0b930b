#pragma once

#include <string>

#include "model/description.hpp"
#include "weights/config.hpp"

namespace ftune::families {

// A Mamba-2 layer under transformers' names. It adds the config's limits and the norm's ε to
// `shape`.
MambaDescription describe_mamba(const Config& config, const std::string& module,
                                const NormDescription& norm, ops::MambaShape shape, bool bias);

}  // namespace ftune::families
