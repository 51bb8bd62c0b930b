#include "model/io/new_tokens.hpp"

#include <algorithm>

#include <ATen/ops/stack.h>

#include "weights/fp8.hpp"

namespace ftune {
namespace {

Tensor mean_of(const TensorFiles& base, const std::string& table, const NewToken& token) {
  std::vector<Tensor> rows;
  rows.reserve(token.pieces.size());
  for (const std::int32_t piece : token.pieces)
    rows.push_back(read_rows(base, table, {piece, 1}).to(at::kFloat));
  return at::stack(rows).mean(0);
}

// Unless another rank has it.
void set_row(const Parameter& parameter, std::int64_t row, const Tensor& value) {
  const Tile own = parameter.own_rows();
  if (row >= own.first && row < own.first + own.rows) parameter.assign(value, {row - own.first, 1});
}

}  // namespace

void start_new_tokens(const Model& model, const TensorFiles& base,
                      std::span<const NewToken> tokens) {
  const ModelDescription& description = model.description;
  for (const auto& [module, other] : {std::pair(description.embedding, description.head),
                                      std::pair(description.head, description.embedding)}) {
    // Files may hold a tied table under either name.
    const std::string stored = (base.contains(module + ".weight") ? module : other) + ".weight";
    const auto apart = std::ranges::find(model.parameters, module + std::string(peft::kTokenRows),
                                         &Parameter::name);
    for (std::int64_t i = 0; i < std::ssize(tokens); ++i) {
      const Tensor row = mean_of(base, stored, tokens[i]);
      set_row(model.held_table(module), tokens[i].id, row);
      if (apart != model.parameters.end()) set_row(*apart, i, row);
    }
  }
}

}  // namespace ftune
