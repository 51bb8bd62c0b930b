// The types of a file's matrices, and the rounding to them, which is ggml's own.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <ggml.h>

#include "gguf/file_type.hpp"
#include "tensor/tensor.hpp"

namespace ftune::gguf {

struct MatrixShape {
  std::string name;
  std::int64_t rows = 0;  // Of all its experts together.
  std::int64_t columns = 0;
};

// The type of each, mixed as llama-quantize mixes them.
std::vector<ggml_type> choose_types(FileType type, std::span<const MatrixShape> matrices);

// What general.file_type calls it.
std::int64_t code_of(FileType type);

// `rows` is contiguous fp32 on the CPU.
std::string quantize(const Tensor& rows, ggml_type type);
Tensor dequantize(std::string_view bytes, ggml_type type, std::int64_t columns);

}  // namespace ftune::gguf
