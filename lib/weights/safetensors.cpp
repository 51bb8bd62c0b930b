#include "weights/safetensors.hpp"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include <ATen/ops/from_blob.h>

#include "support/error.hpp"
#include "support/json.hpp"
#include "weights/safetensors_header.hpp"

namespace ftune {
namespace {

constexpr std::string_view kMend = "Download or copy it again";

using TypeName = std::pair<std::string_view, at::ScalarType>;
constexpr std::array<TypeName, 7> kTypes{{{"F64", at::kDouble},
                                          {"F32", at::kFloat},
                                          {"BF16", at::kBFloat16},
                                          {"F16", at::kHalf},
                                          {"I64", at::kLong},
                                          {"I8", at::kChar},
                                          {"U8", at::kByte}}};

}  // namespace

TensorFiles::TensorFiles(const Path& file) : listing_(file) { add(file); }

TensorFiles TensorFiles::of_model(const Path& folder) {
  if (exists(folder / kModelFile)) return TensorFiles(folder / kModelFile);
  TensorFiles files;
  files.listing_ = folder / kModelIndexFile;
  if (!exists(files.listing_)) {
    throw InputError(
        "{}: there is neither {} nor {}. ftune reads weights as safetensors only: "
        "fetch those, or have transformers' save_pretrained write them",
        folder.string(), kModelFile, kModelIndexFile);
  }
  const Json index = read_json(files.listing_);
  if (!index.contains("weight_map") ||
      !std::ranges::all_of(index["weight_map"],
                           [](const Json& name) { return name.is_string(); })) {
    throw InputError("{}: expected a weight_map from tensors to file names. {}",
                     files.listing_.string(), kMend);
  }
  std::set<std::string> shards;
  for (const Json& name : index["weight_map"]) shards.insert(name.get<std::string>());
  for (const std::string& shard : shards) {
    if (shard.find('/') != std::string::npos) {
      throw InputError("{}: it lists \"{}\"; expected the name of a file beside it",
                       files.listing_.string(), shard);
    }
    if (!exists(folder / shard)) {
      throw InputError("{}: it is missing, though {} lists it. {}", (folder / shard).string(),
                       kModelIndexFile, kMend);
    }
    files.add(folder / shard);
  }
  return files;
}

void TensorFiles::add(const Path& file) {
  files_.push_back({file, MappedFile(file)});
  for (auto& [name, type, shape, bytes] :
       list_stored_tensors(files_.back().mapping.bytes(), file.string())) {
    entries_[name] = {files_.size() - 1, std::move(type), std::move(shape), bytes};
  }
}

std::vector<std::string> TensorFiles::names() const {
  std::vector<std::string> names;
  names.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) names.push_back(name);
  return names;
}

const Path& TensorFiles::file_of(const std::string& name) const {
  return contains(name) ? files_[entries_.at(name).file].path : listing_;
}

Tensor TensorFiles::view(const std::string& name) const {
  const std::string file = file_of(name).string();
  if (!contains(name)) {
    throw InputError(
        "{}: there is no tensor {}. Check that the weights and the config beside them "
        "belong together",
        file, name);
  }
  const Entry& entry = entries_.at(name);
  const auto* type = std::ranges::find(kTypes, entry.type, &TypeName::first);
  if (type == kTypes.end()) {
    throw InputError("{}: {} is stored as {}; expected BF16, F16 or F32. Use an unquantized model",
                     file, name, entry.type);
  }
  return at::from_blob(const_cast<char*>(entry.bytes.data()), entry.shape, type->second);
}

void TensorFiles::release(const std::string& name) const {
  const Entry& entry = entries_.at(name);
  files_[entry.file].mapping.release(entry.bytes);
}

std::string_view safetensors_type(at::ScalarType type) {
  const auto* known = std::ranges::find(kTypes, type, &TypeName::second);
  if (known == kTypes.end()) throw Error("can't write a tensor of {}", c10::toString(type));
  return known->first;
}

void for_each_slice(const Tensor& tensor, const std::function<void(Tile)>& visit) {
  constexpr std::int64_t kSliceBytes = 16 << 20;
  if (tensor.numel() == 0) return;
  const std::int64_t rows = tensor.dim() == 0 ? 1 : tensor.size(0);
  const std::int64_t row_bytes = tensor.numel() / rows * tensor.element_size();
  for_each_tile(rows, std::max<std::int64_t>(1, kSliceBytes / row_bytes), visit);
}

}  // namespace ftune
