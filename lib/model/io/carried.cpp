#include "model/io/carried.hpp"

#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>

#include <ATen/ops/empty.h>

#include "support/error.hpp"
#include "weights/bitsandbytes.hpp"
#include "weights/fp8.hpp"

namespace ftune {
namespace {

using Files = std::shared_ptr<const TensorFiles>;

OutputTensor unquantized(const Files& files, const std::string& name, at::ScalarType type) {
  const auto options = at::dtype(type);
  if (is_four_bit(*files, name)) {
    const std::vector<std::int64_t> shape = four_bit_shape(*files, name);
    return {name, at::empty(shape, options.device(at::kMeta)), [=] {
              Tensor unpacked = at::empty(shape, options);
              ops::dequantize(read_four_bit(*files, name, shape[0], shape[1], at::kCPU), unpacked);
              return unpacked;
            }};
  }
  const Tensor stored = files->meta_tensor(name);
  if (stored.scalar_type() != at::kFloat8_e4m3fn)
    return {name, stored, [=] { return files->view(name); }};
  return {name, at::empty(stored.sizes(), options.device(at::kMeta)),
          [=] { return read_rows(*files, name, {0, stored.size(0)}).to(type); }};
}

// An adapter's tensors for carried weights, each of which must find its weight.
class CarriedUpdates {
 public:
  CarriedUpdates(const StoredAdapter& adapter, const ModelDescription& model)
      : files_(std::make_shared<const TensorFiles>(open_adapter(adapter.folder, model))),
        sizes_(&adapter.sizes) {
    for (const std::string& name : adapter.frozen) {
      if (model.carries(name.substr(peft::kTensorPrefix.size()))) left_[carried_name(name)] = name;
    }
  }

  void apply(OutputTensor& weight, at::ScalarType type) {
    const std::string name = carried_name(weight.name);
    const std::string module = name.substr(0, name.rfind('.'));
    const std::vector<std::int64_t> shape = weight.tensor.sizes().vec();
    if (const auto whole = left_.extract(name)) {
      require(files_->meta_tensor(whole.mapped()).sizes().equals(shape), whole.mapped());
      weight.compute = [=, files = files_, own = whole.mapped()] {
        return files->view(own).to(type);
      };
    } else if (name.ends_with(".weight") && left_.contains(module + ".lora_B.weight") &&
               left_.contains(module + ".lora_A.weight")) {
      const std::string a_name = left_.extract(module + ".lora_A.weight").mapped();
      // A convolution's factors have more dimensions.
      const Tensor a = files_->view(a_name).flatten(1);
      const Tensor b = files_->view(left_.extract(module + ".lora_B.weight").mapped()).flatten(1);
      const peft::LoraSize size = sizes_->at(module);
      require(a.size(0) == size.rank && b.size(1) == size.rank && b.size(0) == shape.at(0) &&
                  b.size(0) * a.size(1) == weight.tensor.numel(),
              a_name);
      weight.compute = [=, mapped = files_, base = std::move(weight.compute)] {
        const Tensor update = b.to(at::kFloat).mm(a.to(at::kFloat)).view(shape);
        return base().to(at::kFloat).add(update, size.scale()).to(type);
      };
    } else {
      return;
    }
    weight.tensor = at::empty(shape, at::dtype(type).device(at::kMeta));
  }

  void require_none_left() const {
    if (!left_.empty()) require(false, left_.begin()->second);
  }

 private:
  void require(bool fits, const std::string& name) const {
    if (fits) return;
    throw InputError("{}: {} fits no weight of the base. Is it the adapter's base?",
                     files_->file_of(name).string(), name);
  }

  Files files_;
  const peft::LoraSizes* sizes_;
  std::map<std::string, std::string> left_;  // By their carried names.
};

}  // namespace

std::vector<OutputTensor> carried_weights(const ModelDescription& model, TensorFiles base,
                                          const std::optional<StoredAdapter>& adapter,
                                          at::ScalarType type) {
  const Files files = std::make_shared<const TensorFiles>(std::move(base));
  std::vector<OutputTensor> weights;
  std::set<std::string> companions;  // Of four-bit weights, which sort before them.
  for (const std::string& name : files->names()) {
    if (!model.carries(name) || companions.contains(name) || is_fp8_scale(*files, name)) continue;
    for (std::string& each : four_bit_tensors(*files, name)) companions.insert(std::move(each));
    weights.push_back(unquantized(files, name, type));
  }
  if (!adapter) return weights;
  CarriedUpdates updates(*adapter, model);
  for (OutputTensor& weight : weights) updates.apply(weight, type);
  updates.require_none_left();
  return weights;
}

}  // namespace ftune
