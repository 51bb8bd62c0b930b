// Makes a model's MTP module, which is otherwise only carried along, a part of the model.
#pragma once

#include "model/description.hpp"
#include "recipe/recipe.hpp"
#include "weights/safetensors.hpp"

namespace ftune {

// Throws InputError unless the model, which is called `name`, has one that ftune can train.
void train_mtp(ModelDescription& model, const MtpRecipe& recipe, const std::string& name);

// Notes how the files, with their own names, store its experts, so that exports do the same. Throws
// InputError if they lack the module.
void find_mtp_weights(MtpDescription& mtp, const TensorFiles& files, const std::string& name);

}  // namespace ftune
