#include "model/description.hpp"

#include <algorithm>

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
}

}  // namespace

std::string_view module_of(const BlockDescription& block) {
  return std::visit([](const auto& kind) -> std::string_view { return kind.module; }, block);
}

bool ModelDescription::has_mamba() const {
  return std::ranges::any_of(blocks, [](const BlockDescription& block) {
    return std::holds_alternative<MambaDescription>(block);
  });
}

bool ModelDescription::carries(std::string_view tensor) const {
  return std::ranges::any_of(carried,
                             [&](const std::string& start) { return tensor.starts_with(start); });
}

std::string ModelDescription::stored_name(const std::string& tensor) const {
  for (const auto& [stored, loaded] : renamed) {
    if (tensor.starts_with(loaded)) return stored + tensor.substr(loaded.size());
  }
  return tensor;
}

Names projections(const ModelDescription& model) {
  Names modules;
  for (const BlockDescription& block : model.blocks)
    std::visit([&](const auto& kind) { list_projections(kind, modules); }, block);
  return modules;
}

}  // namespace ftune
