#include "model/mtp_training.hpp"

#include <algorithm>

#include "support/error.hpp"

namespace ftune {
namespace {

constexpr std::string_view kWayOn = "To train without the mtp section, pass --mtp=false";

bool has_experts(const BlockDescription& block) {
  return std::holds_alternative<ExpertsDescription>(block);
}

}  // namespace

void train_mtp(ModelDescription& model, const MtpRecipe& recipe, const std::string& name) {
  if (!model.mtp) {
    throw InputError(
        "the config of {} has no multi-token prediction module that ftune can train: those are "
        "Nemotron-H's and Qwen3.5's. {}",
        name, kWayOn);
  }
  MtpDescription& mtp = *model.mtp;
  // Ranks that share out experts know one layer of them in each unit.
  if (mtp.stored_modules > 1 || std::ranges::count_if(mtp.blocks, has_experts) > 1) {
    throw InputError(
        "the config of {} has several multi-token prediction modules, or several layers of experts "
        "in one. ftune trains a single module, with at most one such layer. {}",
        name, kWayOn);
  }
  mtp.depth = recipe.depth;
  mtp.loss_weight = recipe.loss_weight;
  std::erase(model.carried, mtp.prefix);
}

void find_mtp_weights(MtpDescription& mtp, const TensorFiles& files, const std::string& name) {
  if (const std::string norm = mtp.hidden_norm.module + ".weight"; !files.contains(norm)) {
    throw InputError(
        "{} has no weights for the multi-token prediction module of its config, such as {}; "
        "transformers leaves them out when it saves. {}",
        name, norm, kWayOn);
  }
  for (BlockDescription& block : mtp.blocks) {
    auto* experts = std::get_if<ExpertsDescription>(&block);
    if (experts != nullptr && files.contains(experts->in.module))
      experts->in.stored = experts->out.stored = ExpertProjection::Stored::stacked;
  }
}

}  // namespace ftune
