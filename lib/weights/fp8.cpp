#include "weights/fp8.hpp"

#include <bit>

#include <ATen/ops/arange.h>

#include "support/error.hpp"

namespace ftune {
namespace {

bool is_fp8(const TensorFiles& files, const std::string& name) {
  return files.contains(name) && files.meta_tensor(name).scalar_type() == at::kFloat8_e4m3fn;
}

// Which of `blocks` each of `some` lies in, along a side of this `length`.
Tensor block_of(Tile some, std::int64_t length, std::int64_t blocks) {
  const auto side = std::bit_ceil(static_cast<std::uint64_t>(round_up(length, blocks) / blocks));
  return at::arange(some.first, some.first + some.rows)
      .floor_divide(static_cast<std::int64_t>(side));
}

}  // namespace

Tensor read_rows(const TensorFiles& files, const std::string& name, Tile rows) {
  Tensor stored = files.view(name, rows);
  if (stored.scalar_type() != at::kFloat8_e4m3fn) return stored;
  const Tensor scales = files.view(name + "_scale_inv").to(at::kFloat);
  if (scales.numel() == 1) return stored.to(at::kFloat) * scales.flatten();
  if (scales.dim() != 2 || stored.dim() != 2 || scales.numel() == 0) {
    throw InputError("{}: {}_scale_inv is neither one number nor a grid of them",
                     files.file_of(name).string(), name);
  }
  const std::int64_t columns = stored.size(1);
  return stored.to(at::kFloat) *
         scales.index_select(0, block_of(rows, files.meta_tensor(name).size(0), scales.size(0)))
             .index_select(1, block_of({0, columns}, columns, scales.size(1)));
}

bool is_fp8_scale(const TensorFiles& files, const std::string& name) {
  return (name.ends_with(".weight_scale_inv") || name.ends_with(".activation_scale")) &&
         is_fp8(files, name.substr(0, name.rfind('.')) + ".weight");
}

}  // namespace ftune
