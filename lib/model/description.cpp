#include "model/description.hpp"

namespace ftune {

std::vector<std::string> projections(const ModelDescription& model) {
  std::vector<std::string> modules;
  const auto add_block = [&](const auto& block) {
    for (const LinearDescription* linear : {&block.in, &block.out}) {
      for (const Projection& part : linear->parts) modules.push_back(part.module);
    }
  };
  for (const BlockDescription& block : model.blocks) std::visit(add_block, block);
  return modules;
}

}  // namespace ftune
