// What every launcher takes: device memory described by pointer and sizes, and a stream.
#pragma once

#include <cstdint>

struct CUstream_st;

namespace ftune::kernels {

using Stream = CUstream_st*;

enum class Type { fp32, bf16, fp16 };

// Most kernels move this many neighbouring elements at once. They need widths and strides that
// are multiples of it, and rows that start on 16 bytes.
inline constexpr int kPack = 8;

// Row-major. An optional matrix is left out by leaving `data` null.
struct Matrix {
  void* data = nullptr;
  Type type = Type::fp32;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t stride = 0;  // Elements from one row to the next.
};

}  // namespace ftune::kernels
