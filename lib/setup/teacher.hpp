#pragma once

#include <optional>

#include "recipe/objectives/declaration.hpp"
#include "setup/model_source.hpp"

namespace ftune {

// The objective's, if it has one. Throws InputError unless it gives ids the meaning that the
// student does; their tables may be padded to different sizes.
std::optional<ModelSource> find_teacher(const ObjectiveDeclaration& objective,
                                        const ModelSource& student);

}  // namespace ftune
