#pragma once

#include "model/model.hpp"
#include "setup/setup.hpp"

namespace ftune {

// Before step 1, on all ranks. Throws InputError if the examples have tokens that the model was
// never trained on and that the run can't teach it. Warns of tokens that only look
// so, and of new ones that no example has.
void check_tokens(const Setup& setup, const Model& model);

}  // namespace ftune
