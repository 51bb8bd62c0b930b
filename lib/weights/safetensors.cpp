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

constexpr std::string_view kSingleFile = "model.safetensors";
constexpr std::string_view kIndexFile = "model.safetensors.index.json";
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
  return {bytes.substr(sizeof length, length), bytes.substr(sizeof length + length)};
}

std::string header_for(std::span<const NamedTensor> tensors) {
  nlohmann::json header{{"__metadata__", {{"format", "pt"}}}};
  std::size_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    const auto* type = std::ranges::find(kTypes, tensor.scalar_type(), &TypeName::second);
    if (type == kTypes.end()) throw Error("{}: can't write a {}", name, tensor.toString());
    header[name] = {{"dtype", type->first},
                    {"shape", tensor.sizes().vec()},
                    {"data_offsets", {offset, offset + tensor.nbytes()}}};
    offset += tensor.nbytes();
  }
  std::string text = header.dump();
  text.resize(round_up(std::ssize(text), 8), ' ');
  const std::uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
}

}  // namespace

TensorFiles::TensorFiles(const Path& file) : listing_(file) { add(file); }

TensorFiles TensorFiles::of_model(const Path& folder) {
  if (exists(folder / kSingleFile)) return TensorFiles(folder / kSingleFile);
  TensorFiles files;
  files.listing_ = folder / kIndexFile;
  if (!exists(files.listing_)) {
    throw InputError(
        "{}: there is neither {} nor {}. ftune reads weights as safetensors only: "
        "fetch those, or have transformers' save_pretrained write them",
        folder.string(), kSingleFile, kIndexFile);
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
    if (!exists(folder / shard)) {
      throw InputError("{}: it is missing, though {} lists it. {}", (folder / shard).string(),
                       kIndexFile, kMend);
    }
    files.add(folder / shard);
  }
  return files;
}

void TensorFiles::add(const Path& file) {
  files_.push_back({file, MappedFile(file)});
  const auto [header_text, data] = split(file, files_.back().mapping.bytes());
  try {
    const auto header = nlohmann::json::parse(header_text);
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

void stream_safetensors(std::span<const NamedTensor> tensors,
                        const std::function<void(std::string_view)>& sink) {
  constexpr std::int64_t kSliceBytes = 16 << 20;
  // Wider types first, so that every tensor is aligned.
  std::vector<NamedTensor> ordered(tensors.begin(), tensors.end());
  std::ranges::stable_sort(ordered, std::greater(),
                           [](const NamedTensor& named) { return named.tensor.element_size(); });
  sink(header_for(ordered));
  for (const auto& [name, tensor] : ordered) {
    const Tensor rows = tensor.dim() == 0 ? tensor.unsqueeze(0) : tensor;
    if (rows.numel() == 0) continue;
    const std::int64_t row_bytes = rows.numel() / rows.size(0) * rows.element_size();
    for (const Tensor& slice : rows.split(std::max<std::int64_t>(1, kSliceBytes / row_bytes))) {
      const Tensor host = slice.contiguous().cpu();
      sink({static_cast<const char*>(host.const_data_ptr()), host.nbytes()});
    }
  }
}

void write_safetensors(const Path& file, std::span<const NamedTensor> tensors) {
  AtomicFile output(file);
  stream_safetensors(tensors, [&](std::string_view bytes) { output.write(bytes); });
  output.commit();
}

void write_model_weights(const Path& folder, std::span<const NamedTensor> tensors,
                         std::int64_t shard_bytes) {
  std::vector<std::vector<NamedTensor>> shards;
  std::int64_t room = 0;
  std::int64_t total = 0;
  for (const NamedTensor& named : tensors) {
    const auto bytes = static_cast<std::int64_t>(named.tensor.nbytes());
    if (shards.empty() || bytes > room) {
      shards.emplace_back();
      room = shard_bytes;
    }
    shards.back().push_back(named);
    room -= bytes;
    total += bytes;
  }
  if (shards.size() == 1) {
    write_safetensors(folder / kSingleFile, tensors);
    return;
  }
  nlohmann::json weight_map;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    const std::string file = fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, shards.size());
    write_safetensors(folder / file, shards[i]);
    for (const NamedTensor& named : shards[i]) weight_map[named.name] = file;
  }
  const nlohmann::json index{{"metadata", {{"total_size", total}}}, {"weight_map", weight_map}};
  write_file(folder / kIndexFile, index.dump(2) + '\n');
}

}  // namespace ftune
