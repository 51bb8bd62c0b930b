// Into E4M3 and out of it, and its transpose. Memory bandwidth is the bound.
//
// A thread block quantizes a row, and reads it twice; the second time it comes from the cache.
#include "kernels/fp8/codes.cuh"
#include "kernels/overlap.cuh"

namespace ftune::kernels {
namespace {

template <typename T>
__global__ void __launch_bounds__(kMostRowThreads)
    quantize_rows_kernel(const Matrix source, const __grid_constant__ Fp8 into) {
  admit_next_kernel();
  await_earlier_kernels();
  RowQuantizer<T> quantizer(into, blockIdx.x);
  along_row(source.columns,
            [&](int column) { quantizer.see(load<T>(source, blockIdx.x, column)); });
  quantizer.settle_and_write(source, blockIdx.x);
}

template <typename T>
__global__ void __launch_bounds__(kMostRowThreads)
    dequantize_rows_kernel(const Fp8 source, const Matrix into) {
  const int64_t row = blockIdx.x;
  const float scale = source.scales[row * source.scale_stride];
  along_row(source.columns, [&](int column) {
    const uint2 words =
        *reinterpret_cast<const uint2*>(source.codes + row * source.stride + column);
    store<T>(into, row, column, make_pack([&](int i) {
               const std::uint32_t pair = widen(i < 4 ? words.x : words.y, i % 2 == 1);
               return __half2float(__ushort_as_half(pair >> (i / 2 % 2 * 16))) * kWidening * scale;
             }));
  });
}

// A thread block transposes a square of 128 codes a side, in shared memory. Pack p of row r lies at
// p ^ (r / 16), so that the words that a warp reads together fall in different banks.
constexpr int kSide = 128;
constexpr int kPacksAcross = kSide / kFp8Pack;
constexpr int kTransposeThreads = kPacksAcross * kSide / 4;

__global__ void __launch_bounds__(kTransposeThreads)
    transpose_codes_kernel(const Fp8 source, const Fp8 into) {
  __shared__ uint4 square[kSide][kPacksAcross];
  const int64_t top = int64_t{blockIdx.y} * kSide;
  const int64_t left = int64_t{blockIdx.x} * kSide;
  const int pack = threadIdx.x % kPacksAcross;
  const int line = threadIdx.x / kPacksAcross;
  const auto pack_at = [&](const Fp8& matrix, int64_t row, int64_t first) {
    return reinterpret_cast<uint4*>(matrix.codes + row * matrix.stride + first) + pack;
  };

  uint4 read[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int64_t row = top + 4 * line + i;
    if (row < source.rows && left + pack * kFp8Pack < source.columns)
      read[i] = *pack_at(source, row, left);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) square[4 * line + i][pack ^ (line / 4)] = read[i];
  __syncthreads();

  // Now a thread has 4 columns of 16 rows.
  if (left + 4 * line >= into.rows || top + pack * kFp8Pack >= into.columns) return;
  std::uint32_t words[kFp8Pack];
#pragma unroll
  for (int i = 0; i < kFp8Pack; ++i) {
    words[i] = reinterpret_cast<const std::uint32_t*>(
        &square[pack * kFp8Pack + i][(line / 4) ^ pack])[line % 4];
  }
#pragma unroll
  for (int byte = 0; byte < 4; ++byte) {
    const auto gather = [&](int i) {
      const unsigned of_each = 0x40 + 0x11 * byte;
      return __byte_perm(__byte_perm(words[i], words[i + 1], of_each),
                         __byte_perm(words[i + 2], words[i + 3], of_each), 0x5410);
    };
    *pack_at(into, left + 4 * line + byte, top) = {gather(0), gather(4), gather(8), gather(12)};
  }
}

}  // namespace

void quantize_rows(const Matrix& source, const Fp8& into, Stream stream) {
  launch("quantize_rows", source.type, [&]<typename T> {
    start_overlapping(quantize_rows_kernel<T>,
                      {dim3(source.rows), dim3(row_threads(source.columns))}, stream, source, into);
  });
}

void dequantize(const Fp8& source, const Matrix& into, Stream stream) {
  launch("dequantize", into.type, [&]<typename T> {
    dequantize_rows_kernel<T><<<into.rows, row_threads(into.columns), 0, stream>>>(source, into);
  });
}

void transpose(const Fp8& source, const Fp8& into, Stream stream) {
  const dim3 blocks(divide_up(source.columns, kSide), divide_up(source.rows, kSide));
  transpose_codes_kernel<<<blocks, kTransposeThreads, 0, stream>>>(source, into);
  check_launch("transpose");
}

}  // namespace ftune::kernels
