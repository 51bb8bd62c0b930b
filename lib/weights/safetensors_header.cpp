#include "weights/safetensors_header.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include <fmt/ranges.h>

#include "support/error.hpp"
#include "support/json.hpp"

namespace ftune {
namespace {

// Not ftune's Json, which keeps keys in order and so takes quadratic time over many of them.
using Header = nlohmann::json;

constexpr std::uint64_t kLongestHeader = 100'000'000;
constexpr int kDeepestHeader = 3;
// Of a tensor whose empty dimensions are counted as 1, since its strides must fit too.
constexpr std::int64_t kMostElements = std::int64_t{1} << 56;

// A file is the header's length in 8 bytes, the header in JSON, and the tensors' bytes.
std::pair<std::string_view, std::string_view> split(std::string_view bytes) {
  std::uint64_t length = 0;
  if (bytes.size() >= sizeof length) std::memcpy(&length, bytes.data(), sizeof length);
  if (bytes.size() < sizeof length || length > bytes.size() - sizeof length) {
    throw InputError("it ends at byte {}, inside its header: cut short, or not safetensors",
                     bytes.size());
  }
  if (length > kLongestHeader) {
    throw InputError("its header claims {} bytes, and the format allows {}", length,
                     kLongestHeader);
  }
  return {bytes.substr(sizeof length, length), bytes.substr(sizeof length + length)};
}

// Before parsing, which would spend some fifty bytes on each bracket.
void check_depth(std::string_view text) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '"') in_string = !in_string;
    if (in_string) {
      if (letter == '\\') ++i;
      continue;
    }
    if (letter == '}' || letter == ']') --depth;
    if ((letter == '{' || letter == '[') && ++depth > kDeepestHeader) {
      throw InputError("its header is damaged: it is nested too deeply");
    }
  }
}

std::vector<std::int64_t> read_sizes(const Header& entry, const char* key,
                                     const std::string& name) {
  const auto is_size = [](const Header& size) {
    return size.is_number_unsigned() && std::in_range<std::int64_t>(size.get<std::uint64_t>());
  };
  const Header& sizes = entry.at(key);
  if (!sizes.is_array() || !std::ranges::all_of(sizes, is_size)) {
    throw InputError("its header is damaged: the {} of {} is not a list of sizes", key, name);
  }
  return sizes;
}

void check_shape(const StoredTensor& tensor) {
  static const std::map<std::string_view, std::int64_t> element_bytes{
      {"F64", 8}, {"I64", 8},  {"U64", 8},     {"F32", 4},     {"I32", 4},
      {"U32", 4}, {"BF16", 2}, {"F16", 2},     {"I16", 2},     {"U16", 2},
      {"I8", 1},  {"U8", 1},   {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"BOOL", 1}};
  std::int64_t elements = 1;
  for (const std::int64_t size : tensor.shape) {
    if (size > kMostElements / elements) {
      throw InputError("its header is damaged: the shape of {} is too large", tensor.name);
    }
    elements *= std::max<std::int64_t>(size, 1);
  }
  if (std::ranges::count(tensor.shape, 0) > 0) elements = 0;
  const auto known = element_bytes.find(tensor.type);
  if (known != element_bytes.end() && elements * known->second != std::ssize(tensor.bytes)) {
    throw InputError("its header is damaged: {} has {} bytes, which is not {} of {}", tensor.name,
                     tensor.bytes.size(), tensor.shape, tensor.type);
  }
}

StoredTensor read_entry(const std::string& name, const Header& entry, std::string_view data) {
  const std::vector<std::int64_t> offsets = read_sizes(entry, "data_offsets", name);
  if (offsets.size() != 2 || offsets[0] > offsets[1]) {
    throw InputError("its header is damaged: the data_offsets of {} are no start and end", name);
  }
  if (offsets[1] > std::ssize(data)) {
    throw InputError("it is cut short: {} should end at byte {} of the data, but there are only {}",
                     name, offsets[1], data.size());
  }
  StoredTensor tensor{.name = name,
                      .type = entry.at("dtype"),
                      .shape = read_sizes(entry, "shape", name),
                      .bytes = data.substr(offsets[0], offsets[1] - offsets[0])};
  check_shape(tensor);
  return tensor;
}

std::vector<StoredTensor> read_header(std::string_view text, std::string_view data) {
  check_depth(text);
  const Header header = Header::parse(text);
  if (!header.is_object()) throw InputError("its header is damaged: it is not a JSON object");
  std::vector<StoredTensor> tensors;
  for (const auto& [name, entry] : header.get_ref<const Header::object_t&>()) {
    if (name != "__metadata__") tensors.push_back(read_entry(name, entry, data));
  }
  std::ranges::sort(tensors, {}, [](const StoredTensor& tensor) {
    return std::pair(tensor.bytes.data(), tensor.bytes.size());
  });
  for (std::size_t i = 1; i < tensors.size(); ++i) {
    if (tensors[i].bytes.begin() < tensors[i - 1].bytes.end()) {
      throw InputError("its header is damaged: {} and {} overlap", tensors[i - 1].name,
                       tensors[i].name);
    }
  }
  return tensors;
}

}  // namespace

std::vector<StoredTensor> list_stored_tensors(std::string_view bytes, const std::string& file) {
  if (bytes.starts_with("version https://git-lfs")) {
    throw InputError("{}: this is a Git LFS pointer, not the weights. Run `git lfs pull` there",
                     file);
  }
  std::string problem;
  try {
    const auto [header, data] = split(bytes);
    return read_header(header, data);
  } catch (const InputError& error) {
    problem = error.what();
  } catch (const Header::exception& error) {
    problem = "its header is damaged: " + describe(error);
  }
  throw InputError("{}: {}. Download or copy it again", file, problem);
}

}  // namespace ftune
