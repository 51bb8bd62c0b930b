#include "weights/bitsandbytes.hpp"

#include <array>
#include <bit>
#include <optional>
#include <string_view>

#include <fmt/ranges.h>

#include "kernels/code_book.hpp"
#include "support/error.hpp"
#include "support/json.hpp"

namespace ftune {
namespace {

constexpr const char* kScales = ".absmax";
constexpr const char* kTable = ".quant_map";
constexpr const char* kGroupMaxima = ".nested_absmax";
constexpr const char* kScaleTable = ".nested_quant_map";
constexpr std::array kStates{".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4"};
constexpr std::string_view kMend = "Download it again, or use the unquantized model";

std::optional<std::string> state_name(const TensorFiles& files, const std::string& name) {
  for (const char* suffix : kStates) {
    if (files.contains(name + suffix)) return name + suffix;
  }
  return std::nullopt;
}

struct State {
  std::vector<std::int64_t> shape;
  std::uint64_t block_size = 0;
  std::optional<float> offset;  // Only nested scales have one.
};

// The tensor's bytes are JSON.
State read_state(const TensorFiles& files, const std::string& name) {
  const std::string place = fmt::format("{}: {}", files.file_of(name).string(), name);
  const Tensor stored = files.view(name);
  try {
    const auto json = nlohmann::json::parse(
        std::string_view(static_cast<const char*>(stored.const_data_ptr()), stored.nbytes()));
    State state{.shape = json.at("shape"), .block_size = json.at("blocksize")};
    if (!std::has_single_bit(state.block_size) || state.block_size < 32 ||
        state.block_size > 4096) {
      throw InputError("{}: blocksize is {}; expected a power of two from 32 to 4096. {}", place,
                       json.at("blocksize").dump(), kMend);
    }
    if (json.contains("nested_offset")) {
      state.offset = json.at("nested_offset").get<float>();
      if (json.at("nested_blocksize").get<double>() != kernels::kDynamicBlock) {
        throw InputError("{}: nested_blocksize is {}; expected {}. {}", place,
                         json.at("nested_blocksize").dump(), kernels::kDynamicBlock, kMend);
      }
    }
    return state;
  } catch (const nlohmann::json::exception& error) {
    throw InputError("{} is damaged: {}. {}", place, describe(error), kMend);
  }
}

// Codes are bytes whatever their label, which bnb_4bit_quant_storage sets.
void read_codes(const TensorFiles& files, const std::string& name, const Tensor& into) {
  const Tensor stored = files.view(name);
  if (stored.nbytes() != into.nbytes()) {
    throw InputError("{}: {} has {} bytes, but its shape calls for {} in 4 bits. {}",
                     files.file_of(name).string(), name, stored.nbytes(), into.nbytes(), kMend);
  }
  if (!into.is_meta()) into.copy_(stored.flatten().view(at::kByte));
  files.release(name);
}

void read_companion(const TensorFiles& files, const std::string& name, const Tensor& into) {
  const Tensor stored = files.view(name);
  if (stored.dtype() != into.dtype() || stored.numel() != into.numel()) {
    throw InputError("{}: {} has {} values of type {}, but its quant_state calls for {} of {}. {}",
                     files.file_of(name).string(), name, stored.numel(),
                     c10::toString(stored.scalar_type()), into.numel(),
                     c10::toString(into.scalar_type()), kMend);
  }
  if (!into.is_meta()) into.copy_(stored.flatten());
  files.release(name);
}

}  // namespace

bool is_four_bit(const TensorFiles& files, const std::string& name) {
  return state_name(files, name).has_value();
}

std::vector<std::string> four_bit_tensors(const TensorFiles& files, const std::string& name) {
  std::vector<std::string> names{name};
  for (const char* suffix : {kScales, kTable, kGroupMaxima, kScaleTable, kStates[0], kStates[1]}) {
    if (files.contains(name + suffix)) names.push_back(name + suffix);
  }
  return names;
}

std::vector<std::int64_t> four_bit_shape(const TensorFiles& files, const std::string& name) {
  State state = read_state(files, state_name(files, name).value_or(name + kStates[0]));
  // Two codes to a byte.
  const auto most = static_cast<std::int64_t>(2 * files.meta_tensor(name).nbytes());
  const std::vector<std::int64_t>& shape = state.shape;
  if (shape.size() != 2 || shape[0] < 1 || shape[1] < 1 || shape[0] > most / shape[1]) {
    throw InputError("{}: {} has the shape {}, which is no matrix of its size. {}",
                     files.file_of(name).string(), name, shape, kMend);
  }
  return std::move(state.shape);
}

ops::FourBit read_four_bit(const TensorFiles& files, const std::string& name, std::int64_t rows,
                           std::int64_t columns, at::Device device) {
  const State state = read_state(files, state_name(files, name).value_or(name + kStates[0]));
  if (const std::vector expected{rows, columns}; state.shape != expected) {
    throw InputError(
        "{}: {} has the shape {}, but the config calls for {}. Check that the weights and the "
        "config belong together",
        files.file_of(name).string(), name, state.shape, expected);
  }
  ops::FourBit weight =
      ops::empty_four_bit(rows, columns, static_cast<std::int64_t>(state.block_size),
                          state.offset ? ops::Scales::nested : ops::Scales::plain, device);
  read_codes(files, name, weight.codes);
  read_companion(files, name + kTable, weight.table);
  read_companion(files, name + kScales, weight.scales);
  if (state.offset) {
    read_companion(files, name + kGroupMaxima, weight.group_maxima);
    read_companion(files, name + kScaleTable, weight.scale_table);
    if (!device.is_meta()) weight.offset.fill_(*state.offset);
  }
  return weight;
}

}  // namespace ftune
