#include "gguf/quantization.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <thread>

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

namespace ftune::gguf {
namespace {

struct Mix {
  std::int64_t code;
  ggml_type usual;
  ggml_type finer;  // For the matrices that suffer most from rounding.
};

Mix mix_of(FileType type) {
  constexpr auto kMixes = std::to_array<Mix>({{0, GGML_TYPE_F32, GGML_TYPE_F32},
                                              {1, GGML_TYPE_F16, GGML_TYPE_F16},
                                              {32, GGML_TYPE_BF16, GGML_TYPE_BF16},
                                              {7, GGML_TYPE_Q8_0, GGML_TYPE_Q8_0},
                                              {18, GGML_TYPE_Q6_K, GGML_TYPE_Q6_K},
                                              {17, GGML_TYPE_Q5_K, GGML_TYPE_Q6_K},
                                              {15, GGML_TYPE_Q4_K, GGML_TYPE_Q6_K}});
  static_assert(kMixes.size() == kFileTypeNames.size());
  return kMixes.at(static_cast<std::size_t>(type));
}

// A row must be whole blocks, of 256 in the K types and of 32 in the others.
ggml_type fitted(ggml_type type, std::int64_t columns) {
  if (columns % ggml_blck_size(type) == 0) return type;
  if (type == GGML_TYPE_Q4_K) return fitted(GGML_TYPE_Q5_0, columns);
  if (type == GGML_TYPE_Q5_K) return fitted(GGML_TYPE_Q5_1, columns);
  return type == GGML_TYPE_Q6_K ? fitted(GGML_TYPE_Q8_0, columns) : GGML_TYPE_F16;
}

// "blk.3.attn_v.weight" is of the kind "attn_v", and so is the projection that has it among others.
std::string kind_of(const std::string& name) {
  const std::size_t end = name.rfind('.');
  const std::size_t start = name.rfind('.', end - 1) + 1;
  const std::string kind = name.substr(start, end - start);
  return kind == "attn_qkv" ? "attn_v" : kind;
}

// The first and last eighths, and every third in between.
bool is_among_finer(std::int64_t place, std::int64_t count) {
  return place < count / 8 || place >= 7 * count / 8 || (place - count / 8) % 3 == 2;
}

}  // namespace

std::vector<ggml_type> choose_types(FileType type, std::span<const MatrixShape> matrices) {
  std::map<std::string, std::int64_t> counts;
  for (const MatrixShape& matrix : matrices) ++counts[kind_of(matrix.name)];

  const Mix mix = mix_of(type);
  std::map<std::string, std::int64_t> places;
  std::vector<ggml_type> types;
  for (const MatrixShape& matrix : matrices) {
    const std::string kind = kind_of(matrix.name);
    const bool is_head = kind == (counts.contains("output") ? "output" : "token_embd");
    const bool is_finer = is_head || ((kind == "attn_v" || kind.starts_with("ffn_down")) &&
                                      is_among_finer(places[kind]++, counts[kind]));
    types.push_back(fitted(is_finer ? mix.finer : mix.usual, matrix.columns));
  }
  return types;
}

std::int64_t code_of(FileType type) { return mix_of(type).code; }

std::string quantize(const Tensor& rows, ggml_type type) {
  const std::int64_t columns = rows.size(1);
  std::string bytes(rows.size(0) * ggml_row_size(type, columns), '\0');
  const std::int64_t threads = at::get_num_threads();
  std::vector<std::jthread> workers;
  for_each_tile(rows.size(0), round_up(rows.size(0), threads) / threads, [&](Tile tile) {
    workers.emplace_back(ggml_quantize_chunk, type, rows.const_data_ptr<float>(), bytes.data(),
                         tile.first * columns, tile.rows, columns, /*imatrix=*/nullptr);
  });
  workers.clear();
  return bytes;
}

Tensor dequantize(std::string_view bytes, ggml_type type, std::int64_t columns) {
  const auto count = static_cast<std::int64_t>(bytes.size() / ggml_row_size(type, columns));
  Tensor rows = at::empty({count, columns}, at::kFloat);
  if (type == GGML_TYPE_F32) {
    std::memcpy(rows.data_ptr(), bytes.data(), bytes.size());
  } else {
    ggml_get_type_traits(type)->to_float(bytes.data(), rows.data_ptr<float>(), rows.numel());
  }
  return rows;
}

}  // namespace ftune::gguf
