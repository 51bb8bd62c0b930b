// A model that also sees images has the config of its text half inside its own. A run
// without pictures has only that half, and carries the rest along. For the rest, see towers.hpp.
#pragma once

#include <string>
#include <vector>

#include "model/description.hpp"
#include "weights/config.hpp"

namespace ftune::families {

struct TextHalf {
  Config config;
  std::string root;  // The module that holds the layers.
};
// The whole, if it is not wrapped. The text half must be of one of these families.
TextHalf text_half(const Config& whole, const std::vector<std::string>& types);

// These add what the wrapper, if there is one, changes: one in LLaVA's layout, one in Qwen's, or
// one whose files have the names of its modules, with `towers` beside the text half.
ModelDescription as_wrapped(ModelDescription model, const Config& whole);
ModelDescription as_wrapped_by_qwen(ModelDescription model, const Config& whole);
ModelDescription as_wrapped_beside(ModelDescription model, const Config& whole,
                                   const std::vector<std::string>& towers);

}  // namespace ftune::families
