// The checkpoints of transformers' Trainer, which TRL, Unsloth, Axolotl and LLaMA-Factory write.
#pragma once

#include "support/files.hpp"

namespace ftune {

// Throws InputError, with the way to train on from its weights, if the folder is one or holds any.
void refuse_trainer_checkpoint(const Path& folder);

}  // namespace ftune
