#include "setup/row_repair.hpp"

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include <fmt/ranges.h>

#include "support/error.hpp"
#include "support/log.hpp"
#include "support/strings.hpp"
#include "weights/fp8.hpp"

namespace ftune {
namespace {

bool is_sound(double norm, const RowRepairRecipe& settings) {
  return std::isfinite(norm) && norm > settings.min_norm;
}

struct Survey {
  std::vector<std::int64_t> damaged;
  double usual_norm = 0;
};

Survey survey_rows(const TensorFiles& base, const std::string& table,
                   const RowRepairRecipe& settings) {
  Survey survey;
  double squares = 0;
  double sound = 0;
  for_each_slice(base.meta_tensor(table), [&](Tile rows) {
    const Tensor norms = read_rows(base, table, rows).to(at::kDouble).norm(2, 1).contiguous();
    for (std::int64_t i = 0; i < rows.rows; ++i) {
      if (const double norm = norms.const_data_ptr<double>()[i]; is_sound(norm, settings)) {
        squares += norm * norm;
        ++sound;
      } else {
        survey.damaged.push_back(rows.first + i);
      }
    }
  });
  base.release(table);
  if (sound == 0) {
    throw InputError("embedding_row_repair.min_norm is {}, and no row of {} is longer. Lower it",
                     settings.min_norm, table);
  }
  survey.usual_norm = std::sqrt(squares / sound);
  return survey;
}

void check_repairable(const Model& model, const ModelSource& source) {
  if (source.first_adapter) {
    throw InputError(
        "embedding_row_repair would change the model that the adapter was trained on. Remove the "
        "section");
  }
  if (!model.embedding.tuned) {
    throw InputError(
        "embedding_row_repair changes rows that an adapter doesn't hold. Add {} to "
        "lora.also_train, or remove the section",
        model.description.embedding);
  }
}

}  // namespace

// Every rank reads all rows for this, and so they agree.
void repair_embedding_rows(const Model& model, const ModelSource& source,
                           const RowRepairRecipe& settings) {
  check_repairable(model, source);
  if (source.random_weights) return;
  const TensorFiles base = source.base_weights();
  const std::string embedding = model.description.embedding + ".weight";
  const std::string head = model.description.head + ".weight";
  // Files may hold a tied table under either name.
  const std::string& inputs = base.contains(embedding) ? embedding : head;
  const std::string& outputs = base.contains(head) ? head : embedding;

  Survey survey = survey_rows(base, inputs, settings);
  std::vector<std::int64_t>& damaged = survey.damaged;
  for (const NewToken& token : source.new_tokens) std::erase(damaged, token.id);
  if (damaged.empty()) return log::info("embedding_row_repair: no row of {} needs it", inputs);
  if (std::ssize(damaged) > settings.max_rows) {
    throw InputError(
        "embedding_row_repair.max_rows is {}, but {} has {} to repair. Check that the weights are "
        "whole, or raise it",
        settings.max_rows, inputs, count_of(std::ssize(damaged), "row"));
  }
  const Parameter& table = model.held_table(model.description.embedding);
  const Tile own = table.own_rows();
  for (const std::int64_t id : damaged) {
    const Tensor row = read_rows(base, outputs, {id, 1}).to(at::kDouble);
    const auto norm = row.norm().item<double>();
    if (!is_sound(norm, settings)) {
      throw InputError(
          "embedding_row_repair: the head's row for token {} is no better than the embedding's, so "
          "there is nothing to repair it from. Remove the section",
          id);
    }
    if (id >= own.first && id < own.first + own.rows)
      table.assign((row * (survey.usual_norm / norm)).to(at::kFloat), {id - own.first, 1});
  }
  log::info("embedding_row_repair: replaced {} of {}, for the ids {}",
            count_of(std::ssize(damaged), "row"), inputs, fmt::join(damaged, ", "));
}

}  // namespace ftune
