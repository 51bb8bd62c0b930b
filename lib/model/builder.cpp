#include "model/builder.hpp"

#include <algorithm>
#include <span>
#include <utility>

#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/zeros.h>

#include "kernels/matrix.hpp"
#include "model/module_names.hpp"
#include "model/weight_streamer.hpp"
#include "parallel/data_parallel.hpp"
#include "support/error.hpp"
#include "tensor/device.hpp"
#include "tensor/transfer.hpp"

namespace ftune {

bool names_tower(std::string_view name, const std::vector<std::string>& roots) {
  return std::ranges::any_of(roots, [&](const std::string& root) {
    return name.find(root.substr(root.rfind('.') + 1)) != std::string_view::npos;
  });
}

bool Tuning::is_in_tower(std::string_view module) const {
  return std::ranges::any_of(tower, [&](const std::string& root) {
    return module == root || module.starts_with(root + ".");
  });
}

// In the tower, a name also takes in all the modules beneath it.
bool Tuning::reaches(const std::string& name, std::string_view module) const {
  if (!is_in_tower(module)) return picks(name, module);
  return names_tower(name, tower) && (picks(name, module) || picks(name + ".*", module));
}

bool Tuning::tunes(std::string_view module) const {
  if (!lora && !is_in_tower(module)) return true;
  return std::ranges::any_of(lora ? lora->also_train : unfreeze,
                             [&](const std::string& name) { return reaches(name, module); });
}

bool Tuning::adapts(std::string_view module) const {
  if (lora && is_in_tower(module)) {
    const auto reaches_it = [&](const std::string& name) { return reaches(name, module); };
    return !tunes(module) && !any_picks(lora->exclude, module) &&
           std::ranges::none_of(lora->exclude, reaches_it) &&
           (sizes.contains(module) || std::ranges::any_of(lora->targets, reaches_it));
  }
  return lora && !tunes(module) && !any_picks(lora->exclude, module) &&
         (lora->targets.empty() || any_picks(lora->targets, module));
}

bool Tuning::adapts_head(const ModelDescription& model) const {
  if (sizes.contains(model.head)) return true;
  return lora && !lora->targets.empty() && adapts(model.head) &&
         !(model.tied && tunes(model.embedding));
}

peft::LoraSize Tuning::size(std::string_view module) const {
  const auto own = sizes.find(module);
  return own == sizes.end() ? peft::size_of(lora.value()) : own->second;
}

std::int64_t Parallelism::partition_of(std::int64_t unit) const {
  std::int64_t end = Units::of_layer(0);
  for (std::int64_t partition = 0; partition < std::ssize(partitions); ++partition) {
    end += partitions[partition].layers;
    if (unit < end) return partition;
  }
  return 0;
}

Builder::Builder(Tuning tuning, at::TensorOptions options, Quantizer quantizer,
                 Parallelism parallelism, Units units)
    : tuning_(std::move(tuning)),
      options_(options),
      quantizer_(std::move(quantizer)),
      world_(std::move(parallelism.world)),
      units_(units),
      expert_ranks_(parallelism.expert_ranks),
      state_offload_(parallelism.state_offload),
      placement_(parallelism.placement) {
  if (placement_.layers > 0) streamer_ = std::make_unique<WeightStreamer>(options.device());
  if (expert_ranks_ > 1)
    dispatcher_ = std::make_shared<TokenDispatcher>(world_.expert_group(expert_ranks_), options);
  if (!parallelism.sharded) return;
  const auto add_buffers = [&](const ProcessGroup& group) {
    const auto buffer = [&] { return AllGatherBuffer(group.rank_info, units, options.device()); };
    all_buffers_.push_back({group, buffer(), buffer()});
  };
  add_buffers(world_.everyone());
  if (dispatcher_ && world_.size() > expert_ranks_)
    add_buffers(world_.expert_replicas(expert_ranks_));
  buffers_ = all_buffers_.data();
}

Builder::~Builder() = default;

void Builder::enter(std::int64_t unit, at::Device device) {
  if (unit != unit_ && is_streamed()) move_unit_to_host();
  unit_ = unit;
  options_ = options_.device(device);
}

bool Builder::is_streamed() const {
  const std::int64_t layer = unit_ - Units::of_layer(0);
  return layer >= 0 && layer < units_.layers && placement_.streams(layer, units_.layers);
}

// Loading, merging and exporting then find its weights there, and need no second path.
void Builder::move_unit_to_host() {
  for (Parameter& parameter : parameters_) {
    if (!streamer_->is_view(parameter.value)) continue;
    parameter.value = streamer_->on_host(unit_, parameter.value);
    parameter.on_host = true;
  }
  for (PackedWeight& packed : packed_) {
    if (packed.unit != unit_) continue;
    for (Tensor* part : {&packed.weight.codes, &packed.weight.scales})
      *part = streamer_->on_host(unit_, *part);
    packed.on_host = true;
  }
}

Tensor Builder::empty_frozen(at::IntArrayRef shape, at::ScalarType type) {
  return is_streamed() ? streamer_->new_view(unit_, shape, type) : empty(shape, type);
}

Tensor Builder::empty_weights(at::IntArrayRef shape, bool tuned) {
  return tuned && tuning_.training ? empty(shape)
                                   : empty_frozen(shape, options_.dtype().toScalarType());
}

Tensor Builder::empty(at::IntArrayRef shape, at::ScalarType type) {
  return buffers_ != nullptr ? buffers_->weights.new_view(unit_, shape, type)
                             : at::empty(shape, options_.dtype(type));
}

double Builder::rounded(double number) const {
  return at::full({}, number, options_.device(at::kCPU)).item<double>();
}

Tensor Builder::gradient(at::IntArrayRef shape) {
  if (!tuning_.training) return {};
  return unclaimed_.emplace_back(buffers_ != nullptr
                                     ? buffers_->gradients.new_view(unit_, shape, at::kFloat)
                                     : at::zeros(shape, options_.dtype(at::kFloat)));
}

std::vector<Tensor> Builder::claim_gradients(std::size_t first) {
  const std::span<const Tensor> since = std::span(unclaimed_).subspan(first);
  std::vector<Tensor> claimed(since.begin(), since.end());
  unclaimed_.resize(first);
  return claimed;
}

GradientSum Builder::gradient_sum(at::IntArrayRef shape) {
  const bool in_bf16 = tuning_.training && tuning_.compact.gradients &&
                       options_.dtype() != at::kFloat && shape.back() % kernels::kPack == 0;
  if (!in_bf16) return {gradient(shape)};
  const Tensor values = new_state(shape, at::kBFloat16, state_offload_.has_gradients(unit_));
  return {unclaimed_.emplace_back(values.zero_()), at::zeros({}, options_.dtype(at::kLong))};
}

Tensor Builder::new_state(at::IntArrayRef shape, at::ScalarType type, bool on_host) const {
  return on_host ? empty_on_host(shape, options_.dtype(type))
                 : at::empty(shape, options_.dtype(type));
}

// Also says how the optimizer is to hold the rest of its state.
void Builder::add_master(Parameter& held) const {
  const Tensor& value = held.value;
  held.offloads_state = !tuning_.lora && value.dim() > 1;
  held.bf16_moments =
      tuning_.compact.moments && value.dim() > 1 && value.scalar_type() != at::kFloat;
  const bool on_host = held.offloads_state && state_offload_.has_optimizer(unit_);
  if (value.scalar_type() == at::kFloat && value.is_contiguous()) {
    held.master = value;
  } else if (value.scalar_type() == at::kBFloat16 && !tuning_.lora) {
    held.remainder = new_state(value.sizes(), at::kShort, on_host).zero_();
  } else {
    held.master = new_state(value.sizes(), at::kFloat, on_host);
  }
}

Parameter Builder::add(Parameter parameter) {
  if (parameter.tuned && !parameter.gradient.defined())
    parameter.gradient = gradient(parameter.value.sizes());
  parameter.unit = unit_;

  Parameter& held = parameters_.emplace_back(parameter);
  if (held.is_of_adapter() && is_streamed() && streamer_->is_view(held.value))
    held.value = streamer_->resident(unit_, held.value);
  if (!all_buffers_.empty()) held.shard = {0, held.value.size(0)};
  if (buffers_ != nullptr) {
    held.shard = {rows_of_rank(held.value.sizes(), buffers_->group.rank_info).first,
                  held.value.size(0)};
    held.value = buffers_->weights.split(unit_, held.value);
    if (held.gradient.defined())
      held.gradient = buffers_->gradients.split(unit_, held.gradient).zero_();
  }
  // An adapter is exported from its masters, so it has them even when it isn't being trained.
  if (held.gradient.defined() || held.is_of_adapter()) add_master(held);
  return parameter;
}

Parameter Builder::add_matrix(Parameter parameter) {
  if (parameter.tuned) {
    GradientSum sum = gradient_sum(parameter.value.sizes());
    parameter.gradient = std::move(sum.values);
    parameter.additions = std::move(sum.additions);
  }
  return add(std::move(parameter));
}

Parameter Builder::add_loose(const std::string& name, Parameter::Role role, at::IntArrayRef shape) {
  const bool multiplies = role == Parameter::Role::norm || role == Parameter::Role::scale;
  return add({.name = name,
              .role = role,
              .tuned = !tuning_.lora,
              .value = empty(shape),
              .stands_alone = false,
              .neutral = multiplies ? 1.0 : 0.0});
}

Parameter Builder::add_lookup_table(const std::string& module, at::IntArrayRef shape) {
  const bool tuned = tuning_.tunes(module);
  const bool on_host = !tuned || !tuning_.training;
  FullySharded::Buffers* const sharded = std::exchange(buffers_, on_host ? nullptr : buffers_);
  Parameter table = add_matrix({.name = module + ".weight",
                                .role = Parameter::Role::embedding,
                                .tuned = tuned,
                                .value = on_host ? empty_on_host(shape, options_) : empty(shape),
                                .on_host = on_host});
  buffers_ = sharded;
  return table;
}

Tensor Builder::add_constant(const std::string& name, at::IntArrayRef shape, double neutral) {
  return add({.name = name,
              .role = Parameter::Role::constant,
              .value = empty(shape, at::kFloat),
              .stands_alone = false,
              .neutral = neutral})
      .value;
}

Tensor Builder::add_scalar(const std::string& name, double neutral) {
  Tensor value = add_constant(name, {1}, neutral);
  parameters_.back().stored_as_scalar = true;
  return value;
}

std::optional<ops::FourBit> Builder::add_packed(const std::string& module, std::int64_t outputs,
                                                std::int64_t inputs) {
  if (!quantizer_ || tuning_.is_in_tower(module)) return std::nullopt;
  const std::string name = module + ".weight";
  std::optional<ops::FourBit> weight = quantizer_(name, outputs, inputs);
  if (!weight) return std::nullopt;
  move_to(options_.device(), {&weight->codes, &weight->table, &weight->scales,
                              &weight->group_maxima, &weight->scale_table, &weight->offset});

  if (is_streamed()) {
    for (Tensor* part : {&weight->codes, &weight->scales})
      *part = empty_frozen(part->sizes(), part->scalar_type()).copy_(*part);
  }

  ops::FourBit held = *weight;
  for (const auto part : {&ops::FourBit::codes, &ops::FourBit::scales}) {
    if (buffers_ == nullptr) break;
    const Tensor whole = held.*part;
    *weight.*part = buffers_->weights.new_view(unit_, whole.sizes(), whole.scalar_type());
    held.*part = buffers_->weights.split(unit_, *weight.*part)
                     .copy_(rows_of_rank(whole.sizes(), buffers_->group.rank_info).of(whole));
  }
  packed_.push_back({name, held, unit_});
  return weight;
}

void Builder::add_update(const std::string& module, Update update) {
  for (Tensor* factor : {&update.a, &update.b}) {
    if (is_streamed() && streamer_->is_view(*factor)) *factor = streamer_->resident(unit_, *factor);
  }
  updates_[module + ".weight"] = std::move(update);
}

Tile Builder::own_experts(std::int64_t count) const {
  if (count % expert_ranks_ != 0) {
    throw InputError(
        "a layer's {} experts can't be shared out evenly over {} ranks. Set distributed.ep_size to "
        "a divisor of both",
        count, expert_ranks_);
  }
  if (all_buffers_.empty()) return {0, count};
  const std::int64_t each = count / expert_ranks_;
  return {world_.expert_group(expert_ranks_).rank_info.rank * each, each};
}

void Builder::for_experts(const std::function<void()>& add) {
  FullySharded::Buffers* const everyones = buffers_;
  if (dispatcher_) buffers_ = all_buffers_.size() > 1 ? &all_buffers_.back() : nullptr;
  add();
  buffers_ = everyones;
}

void Builder::add_absent(const std::string& name, at::IntArrayRef shape, bool tuned) {
  absent_.push_back(name);
  if (!tuned) return;
  const Tensor value = at::empty({0, shape[1]}, options_);
  const Tensor in_fp32 = tuning_.training ? value.new_empty(value.sizes(), at::kFloat) : Tensor();
  parameters_.push_back({.name = name,
                         .tuned = true,
                         .value = value,
                         .gradient = in_fp32,
                         .stands_alone = false,
                         .unit = unit_,
                         .shard = Shard{0, shape[0]}});
  if (tuning_.training) add_master(parameters_.back());
}

TokenDispatcher::Send Builder::add_service(TokenDispatcher::Service service) {
  if (!dispatcher_) return {};
  dispatcher_->add(unit_, std::move(service));
  return [dispatcher = dispatcher_, unit = unit_](const DispatchBuffer& dispatched) {
    dispatcher->send(unit, dispatched);
  };
}

ops::Fp8 Builder::add_fp8(const LinearDescription& linear) {
  if (!tuning_.fp8 || tuning_.is_in_tower(linear.parts.front().module)) return {};
  Fp8Group group;
  std::int64_t outputs = 0;
  for (const Projection& part : linear.parts) {
    if (tuning_.lora && tuning_.tunes(part.module)) return {};
    group.names.push_back(part.module + ".weight");
    outputs += part.outputs;
  }
  group.scale = at::empty({1}, options_.dtype(at::kFloat));
  fp8_groups_.push_back(group);
  return {empty_frozen({outputs, linear.inputs}, at::kFloat8_e4m3fn), group.scale};
}

std::unique_ptr<Exchange> Builder::make_exchange(bool trains_tower) {
  if (!streamer_) return exchange_between_ranks(trains_tower);
  streamer_->wrap(exchange_between_ranks(trains_tower));
  return std::move(streamer_);
}

std::unique_ptr<Exchange> Builder::exchange_between_ranks(bool trains_tower) {
  if (dispatcher_ && dispatcher_->idle()) {
    throw InputError(
        "distributed.ep_size spreads experts over ranks, but this model has none. Leave it out");
  }
  if (buffers_ != nullptr)
    return std::make_unique<FullySharded>(world_, units_, trains_tower, std::move(all_buffers_),
                                          dispatcher_, options_.device());
  if (world_.size() > 1) return std::make_unique<DataParallel>(world_, units_, parameters_);
  return std::make_unique<Exchange>();
}

ops::Norm Builder::add_norm(const NormDescription& norm) {
  if (norm.kind == NormDescription::Kind::none) return {.type = options_.dtype().toScalarType()};
  if (norm.kind == NormDescription::Kind::weightless)
    return {.weight = at::zeros({norm.width}, options_), .epsilon = norm.epsilon, .offset = 1};
  const Parameter weight = add({.name = norm.module + ".weight",
                                .role = Parameter::Role::norm,
                                .tuned = tuning_.tunes(norm.module),
                                .value = empty({norm.width}),
                                .neutral = norm.neutral});
  return {weight.value, weight.gradient, norm.epsilon, norm.offset};
}

}  // namespace ftune
