#include "model/loading.hpp"

#include <cmath>
#include <set>
#include <string>
#include <vector>

#include <fmt/ranges.h>

#include "ops/noise.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "weights/peft.hpp"

namespace ftune {
namespace {

struct Transfer {
  std::string stored_name;
  const Parameter* parameter;
};

std::string head_weight(const ModelDescription& model) { return model.head + ".weight"; }
std::string embedding_weight(const ModelDescription& model) { return model.embedding + ".weight"; }

void check(const TensorFiles& files, const std::vector<Transfer>& transfers,
           std::set<std::string> expected) {
  constexpr std::string_view kMend = "Check that the weights and the config belong together";
  for (const auto& [name, parameter] : transfers) {
    const Tensor stored = files.view(name);
    if (stored.sizes() != parameter->value.sizes()) {
      throw InputError("{}: {} has the shape {}, but the config calls for {}. {}",
                       files.file_of(name).string(), name, stored.sizes().vec(),
                       parameter->value.sizes().vec(), kMend);
    }
    expected.insert(name);
  }
  for (const std::string& name : files.names()) {
    // Old checkpoints hold the rotary frequencies, which follow from the config.
    if (!expected.contains(name) && !name.ends_with(".inv_freq")) {
      throw InputError("{}: the config has no place for the tensor {}. {}",
                       files.file_of(name).string(), name, kMend);
    }
  }
}

void copy(const TensorFiles& files, const std::vector<Transfer>& transfers) {
  for (std::size_t i = 0; i < transfers.size(); ++i) {
    const auto& [name, parameter] = transfers[i];
    log::status(fmt::format("Loading weights: {} of {} tensors", i + 1, transfers.size()));
    parameter->assign(files.view(name).to(parameter->value.device()));
    files.release(name);
  }
  log::status("");
}

}  // namespace

void load_base(const Model& model, const TensorFiles& files, bool stored_tied) {
  const std::string head = head_weight(model.description);
  const std::string embedding = embedding_weight(model.description);
  std::vector<Transfer> transfers;
  for (const Parameter& parameter : model.parameters) {
    if (parameter.is_lora()) continue;
    std::string name = parameter.name;
    if (stored_tied && !files.contains(name) && (name == head || name == embedding)) {
      name = files.contains(head) ? head : embedding;
    }
    transfers.push_back({name, &parameter});
  }
  check(files, transfers, {head});
  copy(files, transfers);
}

void randomize_base(const Model& model, RandomKey key) {
  constexpr double kDeviation = 0.02;
  for (const Parameter& parameter : model.parameters) {
    if (parameter.is_lora()) continue;
    if (parameter.role == Parameter::Role::matrix) {
      ops::fill_uniform(parameter.value, key.with(parameter.name), kDeviation * std::sqrt(3));
    } else {
      parameter.value.fill_(parameter.role == Parameter::Role::norm ? 1 : 0);
    }
    if (parameter.master.defined()) parameter.master.copy_(parameter.value);
  }
}

void start_adapters(const Model& model, RandomKey key) {
  for (const Parameter& parameter : model.parameters) {
    if (!parameter.is_lora()) continue;
    const Tensor& master = parameter.master;
    if (parameter.role == Parameter::Role::lora_a) {
      ops::fill_uniform(master, key.with(parameter.name), 1 / std::sqrt(master.size(1)));
    } else {
      master.zero_();
    }
    parameter.value.copy_(master);
  }
}

void load_adapter(const Model& model, const TensorFiles& files) {
  std::vector<Transfer> transfers;
  for (const Parameter& parameter : model.parameters) {
    if (parameter.tuned) transfers.push_back({peft::tensor_name(parameter.name), &parameter});
  }
  std::set<std::string> also_expected;
  if (model.description.tied && model.embedding.tuned) {
    also_expected.insert(peft::tensor_name(head_weight(model.description)));
  }
  check(files, transfers, also_expected);
  copy(files, transfers);
}

bool keeps_tie(const ModelDescription& model, const TensorFiles& files, bool is_adapter) {
  const auto stored = [&](const std::string& name) {
    return is_adapter ? peft::tensor_name(name) : name;
  };
  const std::string head = stored(head_weight(model));
  const std::string embedding = stored(embedding_weight(model));
  // A model's files may hold the weight under either name; an adapter replaces only what it holds.
  if (!files.contains(head) || !files.contains(embedding)) {
    return !is_adapter || files.contains(head) == files.contains(embedding);
  }
  return files.view(head).equal(files.view(embedding));
}

}  // namespace ftune
