#include "model/io/loading.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <set>
#include <string>
#include <vector>

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include "model/io/remainders.hpp"
#include "model/io/stacked_experts.hpp"
#include "ops/noise.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "tensor/split_master.hpp"
#include "weights/bitsandbytes.hpp"
#include "weights/fp8.hpp"
#include "weights/mxfp4.hpp"
#include "weights/peft.hpp"

namespace ftune {
namespace {

constexpr double kRandomBound = 0.02 * std::numbers::sqrt3;  // A standard deviation of 0.02.
constexpr std::string_view kMend = "Check that the weights and the config belong together";

struct Reading {
  std::string stored_name;
  const Parameter* parameter;
  Tensor fp8_scale;
  std::int64_t added_rows = 0;  // How many of its last rows the files lack.

  std::vector<std::int64_t> stored_shape() const {
    if (parameter->stored_as_scalar) return {};
    std::vector<std::int64_t> shape = parameter->shape();
    shape.front() -= added_rows;
    return shape;
  }
};

std::string head_weight(const ModelDescription& model) { return model.head + ".weight"; }
std::string embedding_weight(const ModelDescription& model) { return model.embedding + ".weight"; }

// Its shape and type once it is read, on the meta device.
Tensor as_read(const TensorFiles& files, const std::string& name) {
  Tensor stored = files.meta_tensor(name);
  return is_mxfp4(files, name) ? stored.new_empty({stored.size(0), 2 * stored.size(1)}, at::kFloat)
                               : stored;
}

Tensor read_widened(const TensorFiles& files, const std::string& name, Tile rows) {
  if (!is_mxfp4(files, name)) return read_rows(files, name, rows);
  const ops::FourBit packed = read_mxfp4(files, name, rows, at::kCPU);
  Tensor widened = at::empty({packed.rows, packed.columns}, at::kFloat);
  ops::dequantize(packed, widened);
  return widened;
}

void check_tensor(const TensorFiles& files, const std::string& name, at::IntArrayRef shape) {
  const std::string file = files.file_of(name).string();
  if (is_four_bit(files, name)) {
    throw InputError(
        "{}: {} is stored in 4 bits, which ftune takes only for frozen projections, and not for "
        "routers, the head or what lora.also_train names. Start from the unquantized model",
        file, name);
  }
  const Tensor stored = as_read(files, name);
  if (stored.sizes() != shape) {
    throw InputError("{}: {} has the shape {}, but the config calls for {}. {}", file, name,
                     stored.sizes().vec(), shape.vec(), kMend);
  }
  if (!stored.is_floating_point()) throw InputError("{}: {} holds integers. {}", file, name, kMend);
}

void check(const TensorFiles& files, const std::vector<Reading>& readings,
           std::set<std::string> expected) {
  for (const Reading& reading : readings) {
    check_tensor(files, reading.stored_name, reading.stored_shape());
    expected.insert(reading.stored_name);
  }
  for (const std::string& name : files.names()) {
    // Old checkpoints hold the rotary frequencies, which follow from the config.
    if (!expected.contains(name) && !name.ends_with(".inv_freq") && !is_fp8_scale(files, name) &&
        !is_mxfp4_scale(files, name)) {
      throw InputError("{}: the config has no place for the tensor {}. {}",
                       files.file_of(name).string(), name, kMend);
    }
  }
}

// PEFT's "all-linear" reaches layers that ftune runs without an adapter, such as Gemma 4's routers.
void refuse_lora_on(const Parameter& weight, const Model& model, const TensorFiles& adapter) {
  const std::string module = weight.name.substr(0, weight.name.rfind('.'));
  const std::string factor = module + ".lora_A.weight";
  if (!adapter.contains(peft::tensor_name(factor)) ||
      std::ranges::count(model.parameters, factor, &Parameter::name) > 0)
    return;
  throw InputError(
      "{}: it has LoRA on {}, which ftune doesn't run. Merge this adapter with PEFT first",
      adapter.file_of(peft::tensor_name(factor)).string(), module);
}

// Every rank reads all rows for this, and so they agree.
void find_scale(const TensorFiles& files, const Fp8Group& group) {
  log::status(fmt::format("Quantizing {}", group.names.front()));
  Tensor largest = group.scale.new_zeros({1});
  for (const std::string& name : group.names) {
    for_each_slice(files.meta_tensor(name), [&](Tile rows) {
      const Tensor moved = read_rows(files, name, rows).to(largest.device());
      largest = largest.maximum(moved.to(at::kFloat).abs().max());
    });
    files.release(name);
  }
  group.scale.copy_(ops::fp8_weight_scale(largest));
}

// A value in bf16 stays the stored one, whichever way its master would round.
void assign(const Parameter& parameter, Tile own, const Tensor& values, const Tensor& remainders) {
  if (remainders.defined() && parameter.remainder.defined()) {
    parameter.assign(values, own);
    own.of(parameter.remainder).copy_(remainders);
    return;
  }
  const bool joins = remainders.defined() &&
                     (parameter.master.defined() || parameter.value.scalar_type() != at::kBFloat16);
  parameter.assign(joins ? join_master(values, remainders) : values, own);
}

void copy(const TensorFiles& files, const std::vector<Reading>& readings,
          const std::optional<StoredRemainders>& remainders = std::nullopt) {
  for (std::size_t i = 0; i < readings.size(); ++i) {
    const Reading& reading = readings[i];
    log::status(fmt::format("Loading weights: {} of {} tensors", i + 1, readings.size()));
    const Parameter& parameter = *reading.parameter;
    if (parameter.stored_as_scalar) {
      parameter.value.copy_(files.view(reading.stored_name));
      continue;
    }
    const Tile all = parameter.own_rows();
    const Tile read{0,
                    std::clamp<std::int64_t>(reading.stored_shape()[0] - all.first, 0, all.rows)};
    if (const Tile added{read.rows, all.rows - read.rows}; added.rows > 0)
      parameter.assign(added.of(parameter.value).zero_(), added);
    for_each_slice(read.of(parameter.value), [&](Tile own) {
      const Tile stored{all.first + own.first, own.rows};
      const Tensor rows = read_widened(files, reading.stored_name, stored);
      if (const Tensor& scale = reading.fp8_scale; scale.defined()) {
        parameter.assign(rows.to(scale.device()) / scale, own);
      } else {
        const Tensor rest = remainders ? remainders->view(reading.stored_name, stored) : Tensor();
        assign(parameter, own, rows, rest);
      }
      // Gemma 4's largest table would otherwise be in the host's memory twice.
      if (remainders) remainders->release(reading.stored_name);
      files.release(reading.stored_name);
    });
  }
  log::status("");
}

// A vision tower is held unquantized, however it is stored.
void unpack(const TensorFiles& files, const Parameter& parameter) {
  const std::vector<std::int64_t> shape = parameter.shape();
  const Tensor whole = at::empty({shape.at(0), shape.at(1)}, at::kFloat);
  ops::dequantize(read_four_bit(files, parameter.name, shape[0], shape[1], at::kCPU), whole);
  parameter.assign(parameter.own_rows().of(whole));
  files.release(parameter.name);
}

// Which of the adapter's tensors takes the place of a parameter of the base, if any.
std::optional<std::string> replacement(const ModelDescription& model, const Parameter& parameter,
                                       const StoredAdapter& adapter) {
  auto table = adapter.tables.find(parameter.name);
  if (table == adapter.tables.end() && model.tied && parameter.name == embedding_weight(model))
    table = adapter.tables.find(head_weight(model));
  return table == adapter.tables.end() ? std::nullopt : std::optional(table->second);
}

// Fills one of the parameter's tensors with its rows of what a single rank would draw.
void draw(const Tensor& into, const Parameter& parameter, RandomKey key, double bound) {
  if (into.numel() == 0) return;
  const Tensor whole = parameter.shard ? into.new_empty(parameter.shape()) : into;
  ops::fill_uniform(whole.flatten(1), key.with(parameter.name), bound);
  if (parameter.shard) into.copy_(parameter.own_rows().of(whole));
}

}  // namespace

TensorFiles open_weights(const Path& folder, const ModelDescription& model) {
  TensorFiles files = TensorFiles::of_model(folder);
  for (const Renaming& names : model.renamed) files.rename(names.stored, names.loaded);
  unstack_experts(files, model);
  return files;
}

void load_base(const Model& model, const TensorFiles& files, bool stored_tied,
               const std::optional<StoredAdapter>& adapter, bool resized) {
  const std::string head = head_weight(model.description);
  const std::string embedding = embedding_weight(model.description);
  std::vector<Reading> readings;
  std::vector<Reading> replaced;
  std::vector<const Parameter*> unpacked;
  for (const Parameter& parameter : model.parameters) {
    if (parameter.is_of_adapter()) continue;
    if (const auto own =
            adapter ? replacement(model.description, parameter, *adapter) : std::nullopt) {
      replaced.push_back({*own, &parameter});
      continue;
    }
    if (model.tuning.is_in_tower(parameter.name) && parameter.value.dim() == 2 &&
        is_four_bit(files, parameter.name)) {
      unpacked.push_back(&parameter);
      continue;
    }
    std::string name = parameter.name;
    if (stored_tied && !files.contains(name) && (name == head || name == embedding)) {
      name = files.contains(head) ? head : embedding;
    }
    Reading& reading = readings.emplace_back(Reading{name, &parameter, model.fp8_scale(parameter)});
    if (resized && (name == head || name == embedding)) {
      const std::int64_t lacking = model.description.vocabulary - files.meta_tensor(name).size(0);
      reading.added_rows = std::max<std::int64_t>(lacking, 0);
    }
  }
  std::set<std::string> also_expected{head, embedding};
  const auto expect = [&](const std::string& weight) {
    for (std::string& name : four_bit_tensors(files, weight)) also_expected.insert(std::move(name));
  };
  for (const PackedWeight& packed : model.packed) expect(packed.name);
  for (const Parameter* parameter : unpacked) expect(parameter->name);
  std::ranges::for_each(model.absent, expect);
  for (const std::string& name : files.names()) {
    if (model.description.carries(name)) also_expected.insert(name);
  }
  check(files, readings, also_expected);
  for (const Fp8Group& group : model.fp8_groups) find_scale(files, group);
  for (const Parameter* parameter : unpacked) unpack(files, *parameter);
  // An adapter's base is what other programs will load it on.
  copy(files, readings, model.tuning.lora ? std::nullopt : std::optional(StoredRemainders(files)));
  if (replaced.empty()) return;
  const TensorFiles tables = open_adapter(adapter->folder, model.description);
  for (const Reading& reading : replaced)
    check_tensor(tables, reading.stored_name, reading.parameter->shape());
  copy(tables, replaced);
}

Quantizer stored_quantizer(const TensorFiles& files, bool quantize, at::Device device) {
  return [=, &files](const std::string& name, std::int64_t rows,
                     std::int64_t columns) -> std::optional<ops::FourBit> {
    if (is_four_bit(files, name)) return read_four_bit(files, name, rows, columns, device);
    if (is_mxfp4(files, name)) {
      check_tensor(files, name, {rows, columns});
      return read_mxfp4(files, name, {0, rows}, device);
    }
    if (!quantize) return std::nullopt;
    log::status(fmt::format("Quantizing {}", name));
    check_tensor(files, name, {rows, columns});
    ops::FourBit packed = ops::empty_nf4(rows, columns, device);
    ops::quantize(packed, [&](Tile tile) { return read_rows(files, name, tile); });
    files.release(name);
    return packed;
  };
}

Quantizer random_quantizer(RandomKey key, const at::TensorOptions& options) {
  return [=](const std::string& name, std::int64_t rows, std::int64_t columns) {
    const Tensor drawn = at::empty({rows, columns}, options);
    ops::fill_uniform(drawn, key.with(name), kRandomBound);
    ops::FourBit packed = ops::empty_nf4(rows, columns, options.device());
    ops::quantize(packed, [&](Tile tile) { return tile.of(drawn); });
    return packed;
  };
}

Quantizer random_mxfp4(RandomKey key, at::Device device) {
  constexpr int kExponent = -7;  // With even codes, about the deviation of other random weights.
  return [=](const std::string& name, std::int64_t rows,
             std::int64_t columns) -> std::optional<ops::FourBit> {
    if (name.find(".experts.") == std::string::npos || columns % kMxfp4Block != 0)
      return std::nullopt;
    if (device.is_meta()) return meta_mxfp4(rows, columns);
    const Tensor drawn = at::empty({rows, columns / 2}, at::device(device));
    ops::fill_uniform(drawn, key.with(name), 128);
    const Tensor blocks = drawn.add_(128).clamp_max_(255).to(at::kByte);
    return from_mxfp4(
        blocks, blocks.new_full({rows, columns / kMxfp4Block}, kMxfp4ExponentBias + kExponent));
  };
}

void randomize_base(const Model& model, RandomKey key) {
  for (const Parameter& parameter : model.parameters) {
    if (parameter.is_lora()) continue;
    if (const Tensor scale = model.fp8_scale(parameter); scale.defined()) {
      const Tensor drawn =
          scale.new_empty(parameter.value.sizes(), model.embedding.value.scalar_type());
      draw(drawn, parameter, key, kRandomBound);
      scale.copy_(ops::fp8_weight_scale(scale.fill_(kRandomBound)));
      parameter.value.copy_(drawn.div_(scale));

    } else if (parameter.value.dim() >= 2) {
      draw(parameter.value, parameter, key, kRandomBound);
    } else {
      parameter.value.fill_(parameter.neutral);
    }
    if (parameter.master.defined()) parameter.master.copy_(parameter.value);
  }
}

void start_adapters(const Model& model, RandomKey key) {
  for (const Parameter& parameter : model.parameters) {
    if (!parameter.is_lora()) continue;
    const Tensor& master = parameter.master;
    if (parameter.role == Parameter::Role::lora_a) {
      draw(master, parameter, key, 1 / std::sqrt(master.size(1)));
    } else {
      master.zero_();
    }
    parameter.value.copy_(master);
  }
}

void load_adapter(const Model& model, const TensorFiles& files, std::set<std::string> frozen) {
  std::vector<Reading> readings;
  for (const Parameter& parameter : model.parameters) {
    if (parameter.tuned) readings.push_back({peft::tensor_name(parameter.name), &parameter});
    refuse_lora_on(parameter, model, files);
    // PEFT saves a whole module's buffers too.
    if (parameter.role == Parameter::Role::constant && model.tuning.is_in_tower(parameter.name))
      frozen.insert(peft::tensor_name(parameter.name));
  }
  const ModelDescription& description = model.description;
  if (description.tied && model.embedding.tuned)
    frozen.insert(peft::tensor_name(head_weight(description)));
  if (description.tied && model.embedding_rows)
    frozen.insert(peft::tensor_name(description.head + std::string(peft::kTokenRows)));
  // Of a trained table that was resized, PEFT also stores what it was before, and a second copy.
  for (const std::string& table : {description.embedding, description.head}) {
    for (const char* copy :
         {".original_module.weight", ".modules_to_save.weight", ".token_adapter.base_layer.weight"})
      frozen.insert(peft::tensor_name(table + copy));
  }
  check(files, readings, std::move(frozen));
  copy(files, readings);
}

bool keeps_tie(const ModelDescription& model, const TensorFiles& files) {
  const std::string head = head_weight(model);
  const std::string embedding = embedding_weight(model);
  // The files may hold the one weight under either name.
  if (!files.contains(head) || !files.contains(embedding)) return true;
  const bool same = files.view(head).equal(files.view(embedding));
  files.release(head);
  files.release(embedding);
  return same;
}

}  // namespace ftune
