#include "model/description.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "support/error.hpp"

namespace ftune {
namespace {

using Names = std::vector<std::string>;

void list_projections(const auto& pair, Names& modules) {
  for (const LinearDescription* linear : {&pair.in, &pair.out}) {
    for (const Projection& part : linear->parts) {
      if (part.adaptable) modules.push_back(part.module);
    }
  }
}

void list_projections(const ExpertsDescription& block, Names& modules) {
  modules.insert(modules.end(), {block.in.module, block.out.module});
  if (block.latent) list_projections(*block.latent, modules);
  if (block.shared) list_projections(*block.shared, modules);
  if (block.beside) list_projections(block.beside->mlp, modules);
}

}  // namespace

std::string ExpertProjection::module_of(std::int64_t expert, const Projection& part) const {
  return fmt::format("{}.{}.{}", module.substr(0, module.rfind('.')), expert, part.module);
}

std::string_view module_of(const BlockDescription& block) {
  return std::visit([](const auto& kind) -> std::string_view { return kind.module; }, block);
}

void ModelDescription::check_length(std::int64_t tokens, std::string_view way_on) const {
  if (!longest_sequence || tokens <= longest_sequence->tokens) return;
  throw InputError(
      "a sequence can have {} tokens here, but ftune runs this model's {} only up to {}. {}",
      tokens, longest_sequence->feature, longest_sequence->tokens, way_on);
}

void ModelDescription::see_pictures(const PictureProcessor& processor, std::int64_t largest_view) {
  if (!tower) {
    throw InputError(
        "ftune can't show pictures to this model. It can to Qwen3.5, Qwen3-VL, Gemma 3, Gemma 4 "
        "but for gemma4_unified (12B), and SmolVLM");
  }
  if (!tower->processor) {
    for (const std::string& root : tower->roots) std::erase(carried, root + ".");
    describe_tower(*this);
  }
  tower->processor = processor;
  tower->most_patches =
      std::max(tower->most_patches, largest_view / processor.patch / processor.patch);
  vision::check_processor(*tower);
}

bool ModelDescription::has_mamba() const {
  return std::ranges::any_of(blocks, [](const BlockDescription& block) {
    return std::holds_alternative<MambaDescription>(block);
  });
}

std::vector<std::pair<ExpertProjection, std::int64_t>> ModelDescription::expert_projections()
    const {
  std::vector<std::pair<ExpertProjection, std::int64_t>> all;
  const auto list = [&](const BlockDescription& block) {
    if (const auto* experts = std::get_if<ExpertsDescription>(&block)) {
      all.emplace_back(experts->in, experts->routing.experts);
      all.emplace_back(experts->out, experts->routing.experts);
    }
  };
  std::ranges::for_each(blocks, list);
  if (trains_mtp()) std::ranges::for_each(mtp.value().blocks, list);
  return all;
}

bool ModelDescription::carries(std::string_view tensor) const {
  return std::ranges::any_of(carried,
                             [&](const std::string& start) { return tensor.starts_with(start); });
}

std::string ModelDescription::stored_name(const std::string& tensor) const {
  for (const auto& [stored, loaded, exported] : renamed) {
    if (exported && tensor.starts_with(loaded)) return stored + tensor.substr(loaded.size());
  }
  return tensor;
}

Names projections(const ModelDescription& model) {
  Names modules;
  const auto list = [&](const BlockDescription& block) {
    std::visit([&](const auto& kind) { list_projections(kind, modules); }, block);
  };
  std::ranges::for_each(model.blocks, list);
  if (model.trains_mtp()) {
    modules.push_back(model.mtp.value().projection.parts.front().module);
    std::ranges::for_each(model.mtp.value().blocks, list);
  }
  for (const StreamMixerDescription& mixer : model.stream_mixers) list_projections(mixer, modules);
  if (const auto& per_layer = model.per_layer_embedding)
    modules.push_back(per_layer->projection.parts.front().module);
  if (model.sees_pictures()) vision::list_projections(model.tower.value(), modules);
  return modules;
}

}  // namespace ftune
