#include "weights/safetensors.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <set>
#include <utility>

#include <ATen/ops/from_blob.h>
#include <fmt/ranges.h>

#include "support/error.hpp"
#include "support/json.hpp"

namespace ftune {
namespace {

constexpr std::uint64_t kLongestHeader = 100'000'000;
constexpr std::string_view kMend = "Download or copy it again";

using TypeName = std::pair<std::string_view, at::ScalarType>;
constexpr std::array<TypeName, 7> kTypes{{{"F64", at::kDouble},
                                          {"F32", at::kFloat},
                                          {"BF16", at::kBFloat16},
                                          {"F16", at::kHalf},
                                          {"I64", at::kLong},
                                          {"I8", at::kChar},
                                          {"U8", at::kByte}}};

// A file is the header's length in 8 bytes, the header in JSON, and the tensors' bytes.
std::pair<std::string_view, std::string_view> split(const Path& file, std::string_view bytes) {
  if (bytes.starts_with("version https://git-lfs")) {
    throw InputError("{}: this is a Git LFS pointer, not the weights. Run `git lfs pull` there",
                     file.string());
  }
  std::uint64_t length = 0;
  if (bytes.size() >= sizeof length) std::memcpy(&length, bytes.data(), sizeof length);
  if (bytes.size() < sizeof length || length > bytes.size() - sizeof length) {
    throw InputError("{}: it ends at byte {}, inside its header: cut short, or not safetensors. {}",
                     file.string(), bytes.size(), kMend);
  }
  if (length > kLongestHeader) {
    throw InputError("{}: its header claims {} bytes, and the format allows {}. {}", file.string(),
                     length, kLongestHeader, kMend);
  }
  return {bytes.substr(sizeof length, length), bytes.substr(sizeof length + length)};
}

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
  const auto [header_text, data] = split(file, files_.back().mapping.bytes());
  try {
    const auto header =
        nlohmann::json::parse(header_text, [&](int depth, auto /*event*/, const auto& /*value*/) {
          if (depth > 3)
            throw InputError("{}: its header is damaged: it is nested too deeply. {}",
                             file.string(), kMend);
          return true;
        });
    for (const auto& [name, entry] : header.items()) {
      if (name == "__metadata__") continue;
      const auto [begin, end] = entry.at("data_offsets").get<std::array<std::size_t, 2>>();
      if (begin > end || end > data.size()) {
        throw InputError(
            "{}: it is cut short: {} should end at byte {} of the data, but there are "
            "only {}. {}",
            file.string(), name, end, data.size(), kMend);
      }
      entries_[name] = {files_.size() - 1, entry.at("dtype"), entry.at("shape"),
                        data.substr(begin, end - begin)};
    }
  } catch (const nlohmann::json::exception& error) {
    throw InputError("{}: its header is damaged: {}. {}", file.string(), describe(error), kMend);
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
  auto bytes = static_cast<double>(at::elementSize(type->second));  // A double can't wrap around.
  for (const std::int64_t size : entry.shape) bytes *= size < 0 ? NAN : static_cast<double>(size);
  if (bytes != static_cast<double>(entry.bytes.size())) {
    throw InputError("{}: its header is damaged: {} has {} bytes, which is not {} of {}. {}", file,
                     name, entry.bytes.size(), entry.shape, entry.type, kMend);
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
