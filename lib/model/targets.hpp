// Which of a model's modules a `lora` section reaches.
#pragma once

#include <string>
#include <vector>

#include "model/model.hpp"

namespace ftune {

// Experts' projections that are stored apart take one adapter together, as in PEFT. So where
// `targets` names all of them, such as gate_proj and up_proj, this names that one.
void join_expert_targets(const ModelDescription& model, std::vector<std::string>& targets);

// Beside other names, as in [all, visual], `all` is every projection of the text model.
void expand_all(const ModelDescription& model, Tuning& tuning);

// Throws InputError if a name in `targets`, `exclude`, `also_train` or `unfreeze` matches no
// module.
void check_targets(const Model& model);

// "LoRA of rank 16 on q_proj ×30, v_proj ×30: 921,600 of 135,436,608 weights (0.68%)"
std::string describe_tuning(const Model& model);

// A LoRA model's settings, with the names that make PEFT reach the very same modules.
LoraRecipe settings_for_peft(const Model& model);

// What `lora.targets` would list to adapt attention alone. Empty if the model has none.
std::vector<std::string> attention_targets(const ModelDescription& model);

}  // namespace ftune
