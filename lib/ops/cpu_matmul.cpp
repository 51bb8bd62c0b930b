// A thread copies a panel of the right factor to where it stays in the cache, and takes bands of
// the left factor's rows past it, as they lie. The innermost loops are oneDNN's.
#include "ops/cpu_matmul.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <numeric>

#include <ATen/TensorIterator.h>
#include <ATen/native/CPUBlas.h>
#include <ATen/ops/arange.h>
#include <ATen/record_function.h>

namespace ftune::ops {
namespace {

using std::int64_t;

constexpr int64_t kBandRows = 96;
constexpr int64_t kPanelRows = 1024;
constexpr int64_t kPanelColumns = 64;
constexpr int64_t kCacheLine = 16;  // In floats.

bool blocks_are_faster() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f");
#else
  return false;
#endif
}

// Gives each of LibTorch's threads a share of [0, count). `at::parallel_for` would do that only if
// ftune itself were built with OpenMP.
void share_among_threads(int64_t count, const std::function<void(int64_t, int64_t)>& work) {
  const Tensor numbers = at::arange(count, at::kLong);
  const auto run = [&](char** data, const int64_t* /*strides*/, int64_t size) {
    const int64_t first = *reinterpret_cast<const int64_t*>(data[0]);
    work(first, first + size);
  };
  at::TensorIteratorConfig().add_const_input(numbers).build().for_each(run, /*grain_size=*/1);
}

// oneDNN compiles and keeps a kernel for each shape and stride that it meets. So what is left after
// whole pieces goes in a few round sizes, and no stride may depend on the number of tokens.
template <typename Body>
void for_each_piece(int64_t first, int64_t end, int64_t whole, Body body) {
  while (first < end) {
    const auto rest = static_cast<std::uint64_t>(end - first);
    const auto round = static_cast<int64_t>(std::max(rest - rest % 64, std::bit_floor(rest)));
    const int64_t size = end - first >= whole ? whole : round;
    body(Tile{first, size});
    first += size;
  }
}

struct View {
  explicit View(const Tensor& matrix)
      : data(matrix.data_ptr<float>()), down(matrix.stride(0)), across(matrix.stride(1)) {}

  float* at(int64_t row, int64_t column) const { return data + row * down + column * across; }

  float* data;
  int64_t down;
  int64_t across;
};

bool is_row_major(const Tensor& matrix) {
  return matrix.stride(1) == 1 && matrix.stride(0) >= matrix.size(1);
}

// Copies part of a matrix to rows that are `stride` apart.
void pack(const View& from, Tile rows, Tile columns, float* to, int64_t stride) {
  if (from.across == 1) {
    for (int64_t row = 0; row < rows.rows; ++row)
      std::copy_n(from.at(rows.first + row, columns.first), columns.rows, to + row * stride);
    return;
  }
  for (int64_t left = 0; left < columns.rows; left += kCacheLine) {
    const int64_t width = std::min(kCacheLine, columns.rows - left);
    for (int64_t row = 0; row < rows.rows; ++row) {
      const float* source = from.at(rows.first + row, columns.first + left);
      for (int64_t i = 0; i < width; ++i) to[row * stride + left + i] = source[i * from.across];
    }
  }
}

// A sum for each place in a cache line, so that the compiler can use vectors.
float dot(const float* x, const float* y, int64_t size) {
  std::array<float, kCacheLine> sums{};
  int64_t done = 0;
  for (; done + kCacheLine <= size; done += kCacheLine) {
#pragma GCC unroll 16
    for (int64_t i = 0; i < kCacheLine; ++i) sums[i] += x[done + i] * y[done + i];
  }
  return std::inner_product(x + done, x + size, y + done,
                            std::reduce(sums.begin(), sums.end(), 0.0F));
}

// For decoding one sequence, which takes as long as reading the row-major `matrix` does.
void multiply_column(const Tensor& output, const Tensor& matrix, const Tensor& column, float scale,
                     bool adds) {
  const Tensor dense = column.contiguous();
  const View a(matrix);
  const View b(dense);
  const View c(output);
  const int64_t depth = matrix.size(1);
  share_among_threads(output.size(0), [&](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row)
      *c.at(row, 0) = scale * dot(a.at(row, 0), b.data, depth) + (adds ? *c.at(row, 0) : 0);
  });
}

// The output and the left factor are row-major.
void multiply_rows(const Tensor& output, const Tensor& left, const Tensor& right, float scale,
                   bool adds) {
  const View a(left);
  const View b(right);
  const View c(output);
  const int64_t rows = output.size(0);
  const int64_t columns = output.size(1);
  const int64_t depth = left.size(1);
  const int64_t bands = round_up(rows, kBandRows) / kBandRows;
  const int64_t panels = round_up(columns, kPanelColumns) / kPanelColumns;
  share_among_threads(panels * bands, [&](int64_t first, int64_t end) {
    alignas(64) std::array<float, kPanelRows * kPanelColumns> panel;
    for (int64_t index = first / bands; index * bands < end; ++index) {
      const int64_t top = std::max<int64_t>(first - index * bands, 0) * kBandRows;
      const int64_t bottom = std::min((end - index * bands) * kBandRows, rows);
      const int64_t column = index * kPanelColumns;
      const int64_t width = std::min(kPanelColumns, columns - column);
      for_each_piece(0, depth, kPanelRows, [&](Tile inner) {
        pack(b, inner, {column, width}, panel.data(), width);
        if (scale != 1) {
          for (int64_t i = 0; i < inner.rows * width; ++i) panel[i] *= scale;
        }
        for_each_piece(top, bottom, kBandRows, [&](Tile band) {
          at::native::cpublas::brgemm(band.rows, width, inner.rows, a.down, width, c.down,
                                      adds || inner.first > 0, a.at(band.first, inner.first),
                                      panel.data(), c.at(band.first, column));
        });
      });
    }
  });
}

// The output is row-major. A left factor that isn't is copied, a block at a time.
void multiply(const Tensor& output, const Tensor& left, const Tensor& right, float scale,
              bool adds) {
  if (is_row_major(left)) {
    (output.size(1) == 1 ? multiply_column : multiply_rows)(output, left, right, scale, adds);
    return;
  }
  constexpr int64_t kBlockRows = 32 * kBandRows;
  const Tensor block =
      left.new_empty({std::min(left.size(0), kBlockRows), kPanelRows + kCacheLine});
  const View from(left);
  const View to(block);
  for_each_tile(left.size(0), kBlockRows, [&](Tile rows) {
    for_each_tile(left.size(1), kPanelRows, [&](Tile inner) {
      share_among_threads(rows.rows, [&](int64_t first, int64_t end) {
        for_each_piece(first, end, kBandRows, [&](Tile band) {
          pack(from, {rows.first + band.first, band.rows}, inner, to.at(band.first, 0), to.down);
        });
      });
      multiply_rows(rows.of(output), block.narrow(0, 0, rows.rows).narrow(1, 0, inner.rows),
                    inner.of(right), scale, adds || inner.first > 0);
    });
  });
}

}  // namespace

void plain_matmul(const Tensor& output, const Tensor& left, const Tensor& right, Blend blend) {
  if (output.is_cpu() && output.scalar_type() == at::kFloat && blocks_are_faster() &&
      left.numel() > 0 && right.numel() > 0) {
    blocked_matmul(output, left, right, blend);
  } else {
    output.addmm_(left, right, blend.keep, blend.scale);
  }
}

void blocked_matmul(const Tensor& output, const Tensor& left, const Tensor& right, Blend blend) {
  RECORD_USER_SCOPE("ftune::blocked_product");
  const auto scale = static_cast<float>(blend.scale);
  const bool adds = blend.keep != 0;
  if (adds && blend.keep != 1) output.mul_(blend.keep);
  // With a thin output, transposing that costs less than transposing the large factor.
  const bool is_better_transposed = (output.size(0) <= kPanelColumns && !is_row_major(right)) ||
                                    (output.size(1) <= kPanelColumns && !is_row_major(left));
  if (is_row_major(output) && !is_better_transposed) {
    multiply(output, left, right, scale, adds);
    return;
  }
  const Tensor transposed = output.new_empty({output.size(1), output.size(0)});
  multiply(transposed, right.t(), left.t(), scale, /*adds=*/false);
  if (adds) {
    output.add_(transposed.t());
  } else {
    output.copy_(transposed.t());
  }
}

}  // namespace ftune::ops
