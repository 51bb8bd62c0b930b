#include "gguf/file.hpp"

#include <algorithm>
#include <cmath>
#include <memory>
#include <utility>

#include <gguf.h>

#include "gguf/quantization.hpp"
#include "support/error.hpp"
#include "support/log.hpp"
#include "weights/safetensors.hpp"

namespace ftune::gguf {
namespace {

using Header = std::unique_ptr<gguf_context, decltype(&gguf_free)>;

struct KeyWriter {
  gguf_context* header;
  const char* key;

  void operator()(bool flag) const { gguf_set_val_bool(header, key, flag); }
  void operator()(std::int64_t count) const {
    gguf_set_val_u32(header, key, static_cast<std::uint32_t>(count));
  }
  void operator()(double number) const {
    gguf_set_val_f32(header, key, static_cast<float>(number));
  }
  void operator()(const std::string& text) const { gguf_set_val_str(header, key, text.c_str()); }
  void operator()(const std::vector<bool>& flags) const {
    const std::vector<std::int8_t> bytes(flags.begin(), flags.end());
    gguf_set_arr_data(header, key, GGUF_TYPE_BOOL, bytes.data(), bytes.size());
  }
  void operator()(const std::vector<std::int32_t>& numbers) const {
    gguf_set_arr_data(header, key, GGUF_TYPE_INT32, numbers.data(), numbers.size());
  }
  void operator()(const std::vector<float>& numbers) const {
    gguf_set_arr_data(header, key, GGUF_TYPE_FLOAT32, numbers.data(), numbers.size());
  }
  void operator()(const std::vector<std::string>& texts) const {
    std::vector<const char*> pointers(texts.size());
    std::ranges::transform(texts, pointers.begin(), &std::string::c_str);
    gguf_set_arr_str(header, key, pointers.data(), pointers.size());
  }
};

void list_tensor(const Header& header, const std::string& name, std::vector<std::int64_t> shape,
                 ggml_type type) {
  const std::unique_ptr<ggml_context, decltype(&ggml_free)> memory(
      ggml_init({.mem_size = ggml_tensor_overhead(), .no_alloc = true}), ggml_free);
  std::ranges::reverse(shape);
  ggml_tensor* const tensor =
      ggml_new_tensor(memory.get(), type, static_cast<int>(shape.size()), shape.data());
  gguf_add_tensor(header.get(), ggml_set_name(tensor, name.c_str()));
}

Tensor selected(const Tensor& matrix, std::int64_t dimension, const Tensor& order) {
  return order.defined() ? matrix.index_select(dimension, order.to(matrix.device())) : matrix;
}

class Writer {
 public:
  Writer(const Path& path, const Layout& layout, const std::vector<OutputTensor>& weights)
      : layout_(&layout), file_(path) {
    for (const OutputTensor& weight : weights) weights_[weight.name] = &weight;
    weights_.try_emplace(layout.model.head + ".weight",
                         weights_.at(layout.model.embedding + ".weight"));
  }

  ExactWeights write(FileType type) && {
    const auto& [matrices, exact] = layout_->tensors;
    const Header header = header_with_keys(type);
    std::vector<MatrixShape> shapes(matrices.size());
    std::ranges::transform(matrices, shapes.begin(), [&](const Matrix& m) { return shape_of(m); });
    const std::vector<ggml_type> types = choose_types(type, shapes);
    for (std::size_t i = 0; i < matrices.size(); ++i) {
      const auto& [name, rows, columns] = shapes[i];
      const std::int64_t experts = matrices[i].experts;
      list_tensor(
          header, name,
          experts > 0 ? std::vector{experts, rows / experts, columns} : std::vector{rows, columns},
          types[i]);
    }
    std::vector<Tensor> values;
    for (const auto& [name, compute] : exact) {
      values.push_back(compute([this](const std::string& weight) { return keep(weight); }));
      list_tensor(header, name, values.back().sizes().vec(), GGML_TYPE_F32);
    }

    std::string bytes(gguf_get_meta_size(header.get()), '\0');
    gguf_get_meta_data(header.get(), bytes.data());
    append(bytes);
    for (std::size_t i = 0; i < matrices.size(); ++i) {
      log::status(fmt::format("Writing weights: {} of {} matrices", i + 1, matrices.size()));
      for (const Piece& piece : matrices[i].pieces) append(piece, types[i]);
      align();
    }
    for (std::size_t i = 0; i < exact.size(); ++i) {
      append(exact[i].name, values[i].reshape({1, -1}), GGML_TYPE_F32);
      align();
    }
    log::status("");
    file_.commit();
    return std::move(kept_);
  }

 private:
  Header header_with_keys(FileType type) const {
    Metadata keys = layout_->keys;
    keys["general.type"] = std::string("model");
    keys["general.file_type"] = code_of(type);
    keys["general.quantization_version"] = std::int64_t{GGML_QNT_VERSION};
    Header header(gguf_init_empty(), gguf_free);
    // Some readers expect the architecture before any key that begins with its name.
    for (const bool general : {true, false}) {
      for (const auto& [key, value] : keys) {
        if (key.starts_with("general.") == general)
          std::visit(KeyWriter{header.get(), key.c_str()}, value);
      }
    }
    return header;
  }

  MatrixShape shape_of(const Matrix& matrix) const {
    MatrixShape shape{matrix.name};
    for (const Piece& piece : matrix.pieces) {
      const Tensor& whole = weights_.at(piece.weight)->tensor;
      shape.rows += (piece.rows.defined() ? piece.rows : whole).size(0);
      shape.columns = whole.size(1);
    }
    return shape;
  }

  Tensor keep(const std::string& weight) {
    return kept_[weight] = weights_.at(weight)->value().to(at::kCPU, at::kFloat,
                                                           /*non_blocking=*/false, /*copy=*/true);
  }

  void append(std::string_view bytes) {
    file_.write(bytes);
    size_ += std::ssize(bytes);
  }

  void append(const std::string& name, const Tensor& rows, ggml_type type) {
    constexpr double kLargestHalf = 65'504;
    const Tensor widened = rows.cpu().to(at::kFloat).contiguous();
    const auto largest = widened.abs().max().item<double>();
    if (!std::isfinite(largest))
      throw InputError("{} has weights that aren't finite. Export an earlier checkpoint", name);
    if (largest > kLargestHalf && type != GGML_TYPE_F32 && type != GGML_TYPE_BF16)
      throw InputError("--gguf: {} has weights too large for this type. Use bf16 or f32", name);
    append(quantize(widened, type));
  }

  void append(const Piece& piece, ggml_type type) {
    const Tensor rows = selected(weights_.at(piece.weight)->value(), 0, piece.rows);
    for_each_slice(rows, [&](Tile slice) {
      append(piece.weight, selected(slice.of(rows), 1, piece.columns), type);
    });
  }

  void align() { append(std::string(round_up(size_, GGUF_DEFAULT_ALIGNMENT) - size_, '\0')); }

  const Layout* layout_;
  std::map<std::string, const OutputTensor*> weights_;
  ExactWeights kept_;
  AtomicFile file_;
  std::int64_t size_ = 0;
};

// Takes the piece's rows off the start of `bytes`.
void read_piece(const Piece& piece, ggml_type type, const MappedFile& file, std::string_view& bytes,
                const Tensor& weight) {
  const std::size_t row_size = ggml_row_size(type, weight.size(1));
  const Tensor back = piece.columns.defined() ? piece.columns.argsort() : Tensor();
  const Tile all{0, (piece.rows.defined() ? piece.rows : weight).size(0)};
  for_each_slice(all.of(weight), [&](Tile slice) {
    const std::string_view stored = bytes.substr(0, slice.rows * row_size);
    const Tensor rows = selected(dequantize(stored, type, weight.size(1)), 1, back).to(weight);
    if (piece.rows.defined()) {
      weight.index_copy_(0, slice.of(piece.rows).to(weight.device()), rows);
    } else {
      slice.of(weight).copy_(rows);
    }
    file.release(stored);
    bytes.remove_prefix(stored.size());
  });
}

}  // namespace

ExactWeights write_model(const Path& file, const Layout& layout, FileType type,
                         const std::vector<OutputTensor>& weights) {
  return Writer(file, layout, weights).write(type);
}

Model read_model(const Path& file, const Layout& layout, const ExactWeights& exact,
                 at::TensorOptions options) {
  const Header header(gguf_init_from_file(file.c_str(), {.no_alloc = true}), gguf_free);
  if (!header) throw Error("{}: ggml can't read what was just written there", file.string());
  const MappedFile mapped(file);
  Model model(layout.model, {}, options);
  std::map<std::string, Tensor> unread;
  for (const Parameter& parameter : model.parameters) {
    if (exact.contains(parameter.name)) {
      parameter.assign(exact.at(parameter.name));
    } else {
      unread[parameter.name] = parameter.value;
    }
  }
  const std::map<std::string, Tensor> weights = unread;
  for (const Matrix& matrix : layout.tensors.matrices) {
    const std::int64_t id = gguf_find_tensor(header.get(), matrix.name.c_str());
    std::string_view bytes = mapped.bytes().substr(gguf_get_data_offset(header.get()) +
                                                   gguf_get_tensor_offset(header.get(), id));
    for (const Piece& piece : matrix.pieces) {
      read_piece(piece, gguf_get_tensor_type(header.get(), id), mapped, bytes,
                 weights.at(piece.weight));
      unread.erase(piece.weight);
    }
  }
  if (!unread.empty()) throw Error("GGUF has no place for the weight {}", unread.begin()->first);
  return model;
}

}  // namespace ftune::gguf
