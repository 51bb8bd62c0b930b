#include "weights/mxfp4.hpp"

#include <cmath>
#include <limits>

#include <fmt/ranges.h>

#include "support/error.hpp"
#include "tensor/device.hpp"

namespace ftune {
namespace {

constexpr std::string_view kScales = "_scales";

std::vector<float> code_values() {
  std::vector<float> values{0, 0.5, 1, 1.5, 2, 3, 4, 6};
  for (std::size_t code = 0; code < 8; ++code) values.push_back(-values[code]);
  return values;
}

std::vector<float> scale_values() {
  std::vector<float> values(256, std::numeric_limits<float>::quiet_NaN());
  for (int byte = 0; byte < 255; ++byte) values[byte] = std::ldexp(1.0F, byte - kMxfp4ExponentBias);
  return values;
}

// Each byte of `name` stands for `weights_each` weights.
void split_bytes(TensorFiles& files, const std::string& name,
                 std::vector<TensorFiles::Matrix> matrices, std::int64_t weights_each,
                 std::string_view suffix) {
  const Tensor stored = files.meta_tensor(name);
  const std::int64_t columns = matrices.front().columns;
  std::int64_t rows = 0;
  for (TensorFiles::Matrix& matrix : matrices) {
    rows += matrix.rows;
    matrix = {matrix.name + std::string(suffix), matrix.rows, columns / weights_each};
  }
  if (stored.scalar_type() != at::kByte || stored.dim() < 3 ||
      stored.size(2) * kMxfp4Block != columns || stored.numel() * weights_each != rows * columns) {
    throw InputError(
        "{}: {} has the shape {}, which is not MXFP4 for {} rows of {}. Check that the weights and "
        "the config belong together",
        files.file_of(name).string(), name, stored.sizes().vec(), rows, columns);
  }
  files.split(name, matrices);
}

ops::FourBit empty_mxfp4(std::int64_t rows, std::int64_t columns, at::Device device) {
  return ops::empty_four_bit(rows, columns, kMxfp4Block, ops::Scales::nested, device);
}

}  // namespace

bool stored_in_mxfp4(const Config& config) {
  return config.is_set("quantization_config") &&
         config.section("quantization_config").text("quant_method", "") == "mxfp4";
}

void split_mxfp4(TensorFiles& files, const std::string& name,
                 const std::vector<TensorFiles::Matrix>& matrices) {
  if (!files.contains(name + "_blocks")) return;
  split_bytes(files, name + "_blocks", matrices, 2, "");
  split_bytes(files, name + std::string(kScales), matrices, kMxfp4Block, kScales);
}

bool is_mxfp4(const TensorFiles& files, const std::string& name) {
  const auto has_bytes = [&](const std::string& tensor) {
    return files.contains(tensor) && files.meta_tensor(tensor).scalar_type() == at::kByte &&
           files.meta_tensor(tensor).dim() == 2;
  };
  const std::string scales = name + std::string(kScales);
  if (!has_bytes(scales) || !has_bytes(name)) return false;
  const Tensor blocks = files.meta_tensor(name);
  return blocks.size(1) % (kMxfp4Block / 2) == 0 &&
         files.meta_tensor(scales).sizes().equals(
             {blocks.size(0), 2 * blocks.size(1) / kMxfp4Block});
}

bool is_mxfp4_scale(const TensorFiles& files, const std::string& name) {
  return name.ends_with(kScales) && is_mxfp4(files, name.substr(0, name.size() - kScales.size()));
}

ops::FourBit read_mxfp4(const TensorFiles& files, const std::string& name, Tile rows,
                        at::Device device) {
  const std::string scales = name + std::string(kScales);
  ops::FourBit weight =
      from_mxfp4(files.view(name, rows).to(device), files.view(scales, rows).to(device));
  files.release(name);
  files.release(scales);
  return weight;
}

// Nested scales are codes into a table, as these are. Their other factor is then 1.
ops::FourBit from_mxfp4(const Tensor& blocks, const Tensor& scales) {
  ops::FourBit weight = empty_mxfp4(blocks.size(0), 2 * blocks.size(1), blocks.device());
  const Tensor bytes = blocks.flatten();
  weight.codes.copy_(bytes.bitwise_left_shift(4)).bitwise_or_(bytes.bitwise_right_shift(4));
  weight.scales.copy_(scales.flatten());
  weight.table.copy_(upload(code_values(), at::kCPU));
  weight.scale_table.copy_(upload(scale_values(), at::kCPU));
  weight.group_maxima.fill_(1);
  weight.offset.zero_();
  return weight;
}

ops::FourBit meta_mxfp4(std::int64_t rows, std::int64_t columns) {
  return empty_mxfp4(rows, columns, at::kMeta);
}

}  // namespace ftune
