// What most mixtures of experts have in common.
#pragma once

#include <string>

#include "model/description.hpp"
#include "weights/config.hpp"

namespace ftune::families {

// Gated MLPs under `module`, still without a router.
ExpertsDescription gated_experts(const std::string& module, const NormDescription& norm,
                                 std::int64_t inner);

// By a softmax over the chosen experts.
ops::Routing top_k_routing(const Config& config, const std::string& experts_key,
                           const std::string& chosen_key);

// Under Qwen's keys and names.
ExpertsDescription experts_in_place_of(const MlpDescription& mlp, const Config& given);

// That of the load-balancing loss, which is 0 unless the config asks for it.
double balance_weight(const Config& config);

}  // namespace ftune::families
