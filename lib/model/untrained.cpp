#include "model/untrained.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include <ATen/ops/cat.h>

#include "weights/fp8.hpp"

namespace ftune {
namespace {

bool trains_row(const Model& model, const std::string& table, std::int32_t id) {
  const auto own =
      model.tuning.tokens.find(model.description.tied ? model.description.embedding : table);
  return model.held_table(table).tuned ||
         (own != model.tuning.tokens.end() && std::ranges::count(own->second, id) > 0);
}

// What a stored table's rows are like, mostly from a sample of them.
class RowStatistics {
 public:
  RowStatistics(const TensorFiles& files, std::string table, std::int64_t old_rows)
      : files_(&files), table_(std::move(table)) {
    constexpr std::int64_t kSampled = 4096;
    std::vector<Tensor> rows;
    for (std::int64_t row = 0; row < old_rows; row += 1 + old_rows / kSampled)
      rows.push_back(read_rows(files, table_, {row, 1}));
    const Tensor sample = at::cat(rows).to(at::kFloat);
    sample_mean_ = sample.mean(0);
    usual_distance_ = length(sample - sample_mean_);
    noise_stands_out_ = !is_noise(sample).any().item<bool>();
  }

  // A rare token's trained row can be near the mean too, so it must be there but for rounding.
  bool is_the_mean(const Tensor& row) {
    constexpr double kSamplingError = 0.15;
    constexpr double kRoundingError = 0.02;
    if (length(row - sample_mean_) > kSamplingError * usual_distance_) return false;
    if (!mean_.defined()) mean_ = mean_of_all();
    return length(row - mean_) <= kRoundingError * length(mean_);
  }

  bool is_lone_noise(const Tensor& row) const {
    return noise_stands_out_ && is_noise(row).item<bool>();
  }

 private:
  // Of several rows, the median.
  static double length(const Tensor& rows) { return rows.norm(2, -1).median().item<double>(); }

  Tensor mean_of_all() const {
    const Tensor whole = files_->meta_tensor(table_);
    const Tensor sum = sample_mean_.new_zeros(sample_mean_.sizes());
    for_each_slice(whole, [&](Tile rows) {
      sum.add_(read_rows(*files_, table_, rows).to(at::kFloat).sum(0));
    });
    return sum / whole.size(0);
  }

  // Within four standard errors of what initialisation draws, in size and in direction.
  Tensor is_noise(const Tensor& rows) const {
    constexpr double kDeviation = 0.02;
    const double error = 4 / std::sqrt(rows.size(1));
    const Tensor size = rows.square().mean(1) / (kDeviation * kDeviation);
    const Tensor cosine = rows.matmul(sample_mean_) / (rows.norm(2, 1) * sample_mean_.norm());
    return ((size - 1).abs() < error * std::numbers::sqrt2) & (cosine.abs() < error);
  }

  const TensorFiles* files_;
  std::string table_;
  Tensor sample_mean_;
  Tensor mean_;  // Undefined until it is needed.
  double usual_distance_ = 0;
  bool noise_stands_out_ = false;
};

}  // namespace

std::vector<std::int32_t> untrained_tokens(const Model& model, std::span<const std::int32_t> ids) {
  constexpr double kAsGoodAsZero = 1e-6;
  const Parameter& embedding = model.held_table(model.description.embedding);
  const Parameter& head = model.held_table(model.description.head);
  const Tile own = embedding.own_rows();
  const auto is_own = [&](std::int64_t row) { return row >= 0 && row < own.rows; };
  const auto is_blank = [&](std::int64_t row) {
    return embedding.value[row].cpu().abs().max().item<double>() < kAsGoodAsZero;
  };
  const auto has_twin = [&](std::int64_t row) {
    const auto same_as = [&](std::int64_t other) {
      return is_own(other) && head.value[row].cpu().equal(head.value[other].cpu());
    };
    return same_as(row - 1) || same_as(row + 1);
  };

  std::vector<std::int32_t> untrained;
  std::ranges::copy_if(ids, std::back_inserter(untrained), [&](std::int32_t id) {
    const std::int64_t row = id - own.first;
    return model.world().any(
        is_own(row) && ((!trains_row(model, model.description.embedding, id) && is_blank(row)) ||
                        (!trains_row(model, model.description.head, id) && has_twin(row))));
  });
  return untrained;
}

FreshTokens fresh_tokens(const Model& model, const TensorFiles& base,
                         std::span<const std::int32_t> ids) {
  FreshTokens fresh;
  for (const std::string& module : {model.description.embedding, model.description.head}) {
    const std::string table = module + ".weight";
    if (!base.contains(table)) continue;
    const std::int64_t count = base.meta_tensor(table).size(0);
    const std::int64_t old_rows = count - count / 8;  // Resizing adds rows at the end.
    std::optional<RowStatistics> statistics;
    for (const std::int32_t id : ids) {
      if (id < old_rows || id >= count || trains_row(model, module, id)) continue;
      if (!statistics) statistics.emplace(base, table, old_rows);
      const Tensor row = read_rows(base, table, {id, 1}).to(at::kFloat);
      if (statistics->is_the_mean(row)) fresh.at_the_mean.insert(id);
      if (statistics->is_lone_noise(row)) fresh.random.insert(id);
    }
    base.release(table);
  }
  return fresh;
}

}  // namespace ftune
