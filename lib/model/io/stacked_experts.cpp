#include "model/io/stacked_experts.hpp"

#include <map>
#include <string>

#include <fmt/ranges.h>

#include "support/error.hpp"
#include "weights/mxfp4.hpp"

namespace ftune {
namespace {

using Stored = ExpertProjection::Stored;

struct Stack {
  std::vector<std::int64_t> shape;
  std::vector<TensorFiles::Matrix> matrices;
};

// `found` is its shape in a file, if it is being read.
Stack stack_of(const ExpertProjection& projection, std::int64_t experts,
               const std::vector<std::int64_t>& found = {}) {
  const std::int64_t inputs = projection.each.inputs;
  Stack stack{.shape = {experts, 0, inputs}};
  for (const Projection& part : projection.each.parts) stack.shape[1] += part.outputs;
  const bool looks_plain = found == stack.shape || stack.shape[1] == inputs;
  const bool transposed = projection.stored == Stored::transposed ||
                          (projection.stored == Stored::told_by_shape && !looks_plain);
  for (std::int64_t expert = 0; expert < experts; ++expert) {
    for (const Projection& part : projection.each.parts)
      stack.matrices.push_back(
          {projection.module_of(expert, part) + ".weight", part.outputs, inputs, transposed});
  }
  if (transposed) std::swap(stack.shape[1], stack.shape[2]);
  return stack;
}

}  // namespace

void unstack_experts(TensorFiles& files, const ModelDescription& model) {
  for (const auto& [projection, experts] : model.expert_projections()) {
    const std::string& name = projection.module;
    std::vector<std::int64_t> found;
    if (files.contains(name)) found = files.meta_tensor(name).sizes().vec();
    const Stack stack = stack_of(projection, experts, found);
    if (const std::string first = name + "s.0.weight"; files.contains(first)) {
      throw InputError(
          "{}: it has experts in Unsloth's own layout, such as {}. Use the original model, whose "
          "experts are in 4 bits already",
          files.file_of(first).string(), first);
    }
    split_mxfp4(files, name, stack.matrices);
    if (!files.contains(name)) continue;
    if (found != stack.shape) {
      throw InputError(
          "{}: {} has the shape {}, but the config calls for {}. Check that the weights and the "
          "config belong together",
          files.file_of(name).string(), name, found, stack.shape);
    }
    files.split(name, stack.matrices);
  }
}

void stack_experts(std::vector<OutputTensor>& tensors, const ModelDescription& model) {
  std::map<std::string, std::size_t> left;
  for (std::size_t i = 0; i < tensors.size(); ++i) left[tensors[i].name] = i;
  std::vector<OutputTensor> stacked;
  for (const auto& [projection, experts] : model.expert_projections()) {
    const Stack stack = stack_of(projection, experts);
    if (projection.stored == Stored::apart || !left.contains(stack.matrices.front().name)) continue;
    OutputTensor whole{.name = projection.module,
                       .transposes_pieces = stack.matrices.front().transposed};
    for (const TensorFiles::Matrix& matrix : stack.matrices) {
      whole.pieces.push_back(tensors[left.at(matrix.name)]);
      left.erase(matrix.name);
    }
    whole.tensor = whole.pieces.front().tensor.new_empty(stack.shape, at::device(at::kMeta));
    stacked.push_back(std::move(whole));
  }
  std::erase_if(tensors, [&](const OutputTensor& output) { return !left.contains(output.name); });
  tensors.insert(tensors.end(), stacked.begin(), stacked.end());
}

}  // namespace ftune
