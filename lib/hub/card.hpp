// The `configs` at the top of a data set's README, which say what its subsets and splits are.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "hub/splits.hpp"

namespace ftune::hub {

inline constexpr const char* card_name = "README.md";

// As `select_data_files`, but in the way of the `datasets` library; nothing if `card`, the README's
// text, has no configs.
std::optional<std::vector<std::string>> select_by_card(const std::string& origin,
                                                       std::string_view card,
                                                       const std::set<std::string>& paths,
                                                       const DataSelection& wanted,
                                                       Unsplit unsplit);

}  // namespace ftune::hub
