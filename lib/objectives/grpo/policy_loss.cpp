#include "objectives/grpo/policy_loss.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include <ATen/ops/cat.h>
#include <ATen/ops/full_like.h>

#include "engine/faults.hpp"
#include "model/token_work.hpp"
#include "model/vision/tower.hpp"
#include "plan/balance.hpp"
#include "tensor/device.hpp"

namespace ftune {
namespace {

template <typename Number>
void append(std::vector<Number>& list, const std::vector<Number>& more) {
  list.insert(list.end(), more.begin(), more.end());
}

double mean(const std::vector<float>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

bool corrects_for_sampler(const GrpoRecipe& recipe, const Engine& engine) {
  return recipe.importance_sampling_correction.value_or(engine.model().tuning.fp8);
}

// A NaN from the sampler is reported as that, and not as a fault of this pass.
Tensor corrections(const Tensor& old, const Tensor& sampled) {
  constexpr double kMost = 3;  // As in TRL.
  return (old - sampled.nan_to_num()).exp().clamp_max(kMost);
}

float mean_correction(const std::vector<float>& old, const std::vector<float>& sampled) {
  return corrections(upload(old, at::kCPU), upload(sampled, at::kCPU)).mean().item<float>();
}

bool broke_off(const Sample& sample) { return std::isnan(sample.sampled.back()); }

}  // namespace

// Each has a number for each token.
struct PolicyLoss::Terms {
  Tensor losses;
  Tensor gradients;  // Of the whole loss, by the token's log-probability.
  Tensor clipped;
  Tensor divergences;  // Undefined without a reference.
};

// What the formula needs of each token, besides its log-probability.
class PolicyLoss::Targets {
 public:
  Targets(const PolicyLoss& loss, Members members, at::Device device) : recipe_(loss.recipe_) {
    const GrpoRecipe& recipe = *recipe_;
    const bool corrects = corrects_for_sampler(recipe, *loss.engine_);
    const bool by_sequence = recipe.importance_sampling_level == ImportanceLevel::sequence;
    std::vector<float> advantages;
    std::vector<float> weights;
    std::vector<float> sampled;
    std::vector<float> old;
    std::vector<float> sequence_ratios;
    std::vector<float> sequence_corrections;
    std::vector<float> reference;
    for (const auto& [group, sample, weight, latest] : members) {
      const std::size_t end = weights.size() + sample->targets();
      advantages.resize(end, static_cast<float>(sample->advantage));
      weights.resize(end, static_cast<float>(weight));
      if (corrects && by_sequence && recipe.loss_type != LossType::cispo) {
        sequence_corrections.resize(
            end, mean_correction(sample->old.empty() ? latest : sample->old, sample->sampled));
      } else if (corrects) {
        append(sampled, sample->sampled);
      }
      append(old, sample->old);
      append(reference, sample->reference);
      if (by_sequence && !sample->old.empty())
        sequence_ratios.resize(end, static_cast<float>(std::exp(mean(latest) - mean(sample->old))));
    }
    const auto if_known = [&](const std::vector<float>& values) {
      return values.size() == weights.size() ? upload(values, device) : Tensor();
    };
    advantages_ = upload(advantages, device);
    weights_ = upload(weights, device);
    sampled_ = if_known(sampled);
    old_ = if_known(old);
    sequence_ratios_ = if_known(sequence_ratios);
    sequence_corrections_ = if_known(sequence_corrections);
    reference_ = if_known(reference);
  }

  // A sequence's ratio moves with each of its n tokens by 1/n, and enters n terms of one weight. So
  // its gradients have the form of a token's, but with the mean of its tokens' corrections.
  Terms terms(const Tensor& log_probabilities, std::int64_t first) const {
    const Tile tile{first, log_probabilities.size(0)};
    const Tensor old = old_.defined() ? tile.of(old_) : log_probabilities;
    const Tensor ratios =
        sequence_ratios_.defined() ? tile.of(sequence_ratios_) : (log_probabilities - old).exp();
    Terms terms = surrogate(ratios, tile.of(advantages_), log_probabilities);
    if (sampled_.defined() || sequence_corrections_.defined()) {
      const Tensor factors =
          sampled_.defined() ? corrections(old, tile.of(sampled_)) : tile.of(sequence_corrections_);
      terms.losses.mul_(factors);
      terms.gradients.mul_(factors);
    }
    if (reference_.defined()) {
      const Tensor difference = tile.of(reference_) - log_probabilities;
      terms.divergences = difference.expm1() - difference;
      if (recipe_->beta > 0) {
        terms.losses.add_(terms.divergences, recipe_->beta);
        terms.gradients.sub_(difference.expm1(), recipe_->beta);
      }
    }
    terms.losses.mul_(tile.of(weights_));
    terms.gradients.mul_(tile.of(weights_));
    return terms;
  }

 private:
  Terms surrogate(const Tensor& ratios, const Tensor& advantages,
                  const Tensor& log_probabilities) const {
    const GrpoRecipe& recipe = *recipe_;
    if (recipe.loss_type == LossType::cispo) {
      const Tensor factors = -ratios.clamp_max(recipe.epsilon_high) * advantages;
      return {.losses = factors * log_probabilities,
              .gradients = factors,
              .clipped = (ratios > recipe.epsilon_high).logical_and(advantages > 0)};
    }
    if (recipe.loss_type == LossType::sapo) {
      const Tensor temperatures = at::full_like(ratios, recipe.sapo_temperature_neg)
                                      .masked_fill(advantages > 0, recipe.sapo_temperature_pos);
      const Tensor gates = (temperatures * (ratios - 1)).sigmoid();
      return {.losses = -4 * gates / temperatures * advantages,
              .gradients = -4 * gates * (1 - gates) * ratios * advantages,
              .clipped = ratios.new_zeros(ratios.sizes(), at::kBool)};
    }
    const Tensor free = ratios * advantages;
    const Tensor held = ratios.clamp(1 - recipe.epsilon, 1 + recipe.epsilon_high) * advantages;
    const Tensor clipped = held < free;
    return {-free.minimum(held), -free.masked_fill(clipped, 0), clipped};
  }

  const GrpoRecipe* recipe_;
  Tensor advantages_;
  Tensor weights_;
  Tensor sampled_;  // Undefined unless each token has its own correction.
  Tensor old_;      // Undefined before the round's first update, when every ratio is 1.
  Tensor sequence_ratios_;
  Tensor sequence_corrections_;
  Tensor reference_;
};

PolicyLoss::PolicyLoss(const GrpoRecipe& recipe, const Engine& engine, Round& round)
    : recipe_(&recipe), engine_(&engine), round_(&round) {
  std::int64_t completions = 0;
  for (Group& group : round.groups) {
    tokens_ += std::ssize(group.prompt);
    for (Sample& sample : group.samples) {
      ++completions;
      tokens_ += std::ssize(sample.ids);
      if (recipe.mask_truncated_completions && !sample.finished) continue;
      unmasked_tokens_ += sample.targets();
      members_.push_back({&group, &sample});
    }
  }
  for (Member& member : members_) {
    std::int64_t divisor = unmasked_tokens_;
    if (recipe.loss_type == LossType::grpo || recipe.loss_type == LossType::sapo)
      divisor = completions * member.sample->targets();
    if (recipe.loss_type == LossType::dr_grpo) divisor = completions * recipe.max_completion_length;
    member.weight = 1 / static_cast<double>(divisor);
  }
  const auto rest = std::ranges::stable_partition(members_, [&](const Member& member) {
    return recipe.beta > 0 || member.sample->advantage != 0 || broke_off(*member.sample);
  });
  trained_count_ = rest.begin() - members_.begin();
  if (!recipe.max_kl) members_.erase(rest.begin(), rest.end());
}

Batch PolicyLoss::batch_of(Members members) const {
  std::vector<Branch> branches;
  std::vector<std::vector<std::uint8_t>> masks;
  masks.reserve(members.size());
  for (const Member& member : members) {
    const Sample& sample = *member.sample;
    auto& mask = masks.emplace_back(sample.is_target.empty() ? 0 : member.group->prompt.size());
    append(mask, sample.is_target);
    branches.push_back({member.group->prompt, sample.ids, mask, member.group->pictures});
  }
  Batch batch = pack_shared(branches, engine_->model().device());
  batch.temperature = recipe_->temperature;
  return batch;
}

ops::TokenGradients PolicyLoss::gradients_of(Members members, const Tensor& loss_scale) const {
  return [targets = Targets(*this, members, loss_scale.device()), loss_scale](const Tensor& chunk,
                                                                              std::int64_t first) {
    return targets.terms(chunk, first).gradients * loss_scale;
  };
}

void PolicyLoss::prefetch(Members members) const {
  if (!engine_->model().tower) return;
  std::vector<Picture> pictures;
  const Group* latest = nullptr;
  for (const Member& member : members) {
    if (std::exchange(latest, member.group) != member.group) append(pictures, latest->pictures);
  }
  engine_->model().tower->prefetch(std::move(pictures));
}

std::vector<PolicyLoss::Members> PolicyLoss::own_micro_batches(Members members) const {
  std::vector<SharedLength> lengths;
  std::vector<double> costs;
  const std::int64_t width = engine_->model().description.width;
  for (const Member& member : members) {
    const SharedLength length{member.group - round_->groups.data(),
                              std::ssize(member.group->prompt) - 1, std::ssize(member.sample->ids)};
    lengths.push_back(length);
    const double of_prompt = cost_of(length.shared, 0, width) +
                             cost_of_pictures(engine_->model(), member.group->pictures);
    costs.push_back(cost_of(length.own, length.shared, width) +
                    of_prompt / static_cast<double>(member.group->samples.size()));
  }
  const MicroBatch own = balance_in_order(costs, engine_->world().rank_info());
  prefetch(members.subspan(own.first, own.count));
  std::vector<Members> parts;
  for (const MicroBatch part :
       cut_shared(std::span(lengths).subspan(own.first, own.count), engine_->chunking()))
    parts.push_back(members.subspan(own.first + part.first, part.count));
  return parts;
}

void PolicyLoss::pool(Members members, const std::vector<Tensor>& own) const {
  std::string_view own_bytes;
  const Tensor joined = own.empty() ? Tensor() : at::cat(own).cpu();
  if (joined.defined())
    own_bytes = {static_cast<const char*>(joined.const_data_ptr()), joined.nbytes()};
  std::string all;
  for (const std::string& bytes : engine_->world().all_gather(own_bytes)) all += bytes;
  const char* next = all.data();
  for (Member& member : members) {
    member.latest.resize(member.sample->targets());
    const std::span<std::byte> into = std::as_writable_bytes(std::span(member.latest));
    std::memcpy(into.data(), std::exchange(next, next + into.size()), into.size());
  }
}

void PolicyLoss::score(Members members) const {
  if (members.empty()) return;
  std::vector<Tensor> own;
  engine_->together([&] {
    for (const Members part : own_micro_batches(members))
      own.push_back(engine_->score(batch_of(part)));
  });
  pool(members, own);
}

void PolicyLoss::train(Members members, const Tensor& loss_scale) const {
  if (members.empty()) return;
  const std::vector<Members> parts = own_micro_batches(members);
  std::vector<Tensor> own;
  engine_->accumulate_step(std::ssize(parts), [&](std::int64_t i) {
    own.push_back(engine_->accumulate(batch_of(parts[i]), gradients_of(parts[i], loss_scale)));
  });
  pool(members, own);
}

// In the micro-batches of training, so that equal weights give a KL of exactly 0.
void PolicyLoss::consult(const ReferencePolicy& reference) {
  const auto lacks = [](const Member& member) { return member.sample->reference.empty(); };
  if (std::ranges::none_of(members_, lacks)) return;
  reference.stand_in([&] {
    score(trained());
    score(watched());
  });
  for (Member& member : members_) member.sample->reference = member.latest;
}

// A token's gradient then depends on its whole sequence, which may span several chunks of the loss.
void PolicyLoss::score_for_sequence_ratios() {
  const auto has_old = [](const Member& member) { return !member.sample->old.empty(); };
  if (recipe_->importance_sampling_level == ImportanceLevel::sequence &&
      (std::ranges::any_of(trained(), has_old) || corrects_for_sampler(*recipe_, *engine_)))
    score(trained());
}

StepLoss PolicyLoss::accumulate(const Tensor& loss_scale) {
  score_for_sequence_ratios();
  train(trained(), loss_scale);
  score(watched());

  StepLoss result{.loss = loss_scale.new_zeros({}, at::kDouble),
                  .tokens = tokens_,
                  .target_tokens = unmasked_tokens_,
                  .metrics = round_->metrics.listed()};
  if (!members_.empty()) measure(result);
  return result;
}

void PolicyLoss::measure(StepLoss& result) {
  std::vector<float> latest;
  std::vector<float> sampled;
  for (const Member& member : members_) {
    append(latest, member.latest);
    append(sampled, member.sample->sampled);
  }
  const Tensor log_probabilities = upload(latest, at::kCPU).to(at::kDouble);
  const Terms terms = Targets(*this, members_, at::kCPU).terms(log_probabilities, 0);
  result.loss.fill_(terms.losses.sum().item<double>());
  if (std::ranges::any_of(sampled, [](float number) { return std::isnan(number); }))
    result.loss.fill_(NAN);  // So that the guard skips the step.

  if (members_.front().sample->old.empty()) {
    round_->metrics.logprob_gap =
        (log_probabilities - upload(sampled, at::kCPU)).abs().mean().item<double>();
    for (Member& member : members_) member.sample->old = member.latest;
  }
  PolicyMetrics metrics = round_->metrics;
  if (terms.divergences.defined()) metrics.kl = terms.divergences.mean().item<double>();
  metrics.clipped_share =
      terms.clipped.sum().item<double>() / static_cast<double>(unmasked_tokens_);
  result.metrics = metrics.listed();
}

std::vector<Fault> PolicyLoss::find_faults(const Tensor& loss_scale) {
  score_for_sequence_ratios();
  std::vector<Fault> faults;
  for (Member& member : trained()) {
    if (!faults.empty() && faults.back().source == member.group->source) continue;
    const Members alone(&member, 1);
    if (const auto place = find_fault(*engine_, batch_of(alone), gradients_of(alone, loss_scale)))
      faults.push_back({member.group->source, *place});
  }
  return faults;
}

}  // namespace ftune
