#include "objectives/reference_scores.hpp"

#include <algorithm>
#include <cmath>

#include <ATen/ops/full.h>

#include "checkpoint/record.hpp"
#include "checkpoint/store.hpp"
#include "weights/safetensors.hpp"

namespace ftune {
namespace {

Tensor unknown(std::int64_t examples) { return at::full({examples}, NAN, at::kDouble); }

// It says what they hold for, so a resume with other examples or another storage finds none.
std::string name_of_scores(const Setup& setup) {
  return fmt::format("log_probabilities.{}{}", setup.data.train.fingerprint(),
                     setup.source.quantized_as());
}

}  // namespace

ReferenceScores::ReferenceScores(const Setup& setup, const Model& model,
                                 const std::optional<Path>& saved)
    : data_(&setup.data),
      policy_(model, saved),
      training_{name_of_scores(setup), unknown(data_->train.size())},
      validation_(unknown(data_->validation ? data_->validation->size() : 0)) {
  if (saved && TensorFiles(*saved / kReferenceFile).contains(training_.name))
    restore_state(*saved / kReferenceFile, {&training_, 1});
}

std::vector<double> ReferenceScores::of(const Dataset& dataset,
                                        std::span<const std::int64_t> indices,
                                        const std::function<std::vector<double>()>& score) {
  auto* const kept =
      (&dataset == &data_->train ? training_.tensor : validation_).data_ptr<double>();
  std::vector<double> scores;
  for (const std::int64_t index : indices) scores.push_back(kept[index]);
  if (std::ranges::none_of(scores, [](double one) { return std::isnan(one); })) return scores;

  policy_.stand_in([&] { scores = score(); });
  for (std::size_t i = 0; i < indices.size(); ++i) kept[indices[i]] = scores[i];
  return scores;
}

OutputFile ReferenceScores::file() const {
  OutputFile file = policy_.file();
  file.tensors.push_back({training_.name, training_.tensor});
  return file;
}

}  // namespace ftune
