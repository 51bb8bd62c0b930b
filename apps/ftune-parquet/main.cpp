// ftune-parquet FILE [COLUMN...]: writes a Parquet file's rows as JSONL, with bytes only in those
// columns. ftune runs it as a child, so that it needs Apache Arrow's 50 MB of libraries
// only when it is given such a file.
#include <algorithm>
#include <cctype>
#include <iostream>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/io/file.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <arrow/util/base64.h>
#include <nlohmann/json.hpp>
#include <parquet/arrow/reader.h>
#include <parquet/file_reader.h>

namespace {

using Json = nlohmann::ordered_json;

enum class Bytes : std::uint8_t { left_out, in_base64 };

template <typename Value>
Value unwrap(arrow::Result<Value> result) {
  if (!result.ok()) throw std::runtime_error(result.status().message());
  return std::move(result).ValueUnsafe();
}

Json to_json(const arrow::Array& array, std::int64_t index, Bytes bytes);

template <typename List>
Json list_to_json(const arrow::Array& array, std::int64_t index, Bytes bytes) {
  const auto& lists = static_cast<const List&>(array);
  Json items = Json::array();
  for (std::int64_t i = 0; i < lists.value_length(index); ++i) {
    items.push_back(to_json(*lists.values(), lists.value_offset(index) + i, bytes));
  }
  return items;
}

// A column has one type, so each row has the fields of all others, as nulls. Left in, they would
// give each tool the other tools' parameters.
Json struct_to_json(const arrow::StructArray& structs, std::int64_t index, Bytes bytes) {
  Json object = Json::object();
  for (int i = 0; i < structs.num_fields(); ++i) {
    Json value = to_json(*structs.field(i), index, bytes);
    if (!value.is_null()) object[structs.type()->field(i)->name()] = std::move(value);
  }
  return object;
}

Json map_to_json(const arrow::MapArray& maps, std::int64_t index, Bytes bytes) {
  Json object = Json::object();
  for (std::int64_t i = maps.value_offset(index); i < maps.value_offset(index + 1); ++i) {
    object[unwrap(maps.keys()->GetScalar(i))->ToString()] = to_json(*maps.items(), i, bytes);
  }
  return object;
}

// A JPEG, PNG, WebP, GIF or TIFF file.
bool is_picture(std::string_view file) {
  return file.starts_with("\xff\xd8\xff") || file.starts_with("\x89PNG") ||
         (file.size() >= 12 && file.substr(8, 4) == "WEBP") || file.starts_with("GIF8") ||
         file.starts_with(std::string_view("II*\0", 4)) ||
         file.starts_with(std::string_view("MM\0*", 4));
}

Json scalar_to_json(const arrow::Array& array, std::int64_t index, Bytes bytes) {
  const arrow::Type::type type = array.type_id();
  if (arrow::is_binary(type) || type == arrow::Type::FIXED_SIZE_BINARY) {
    const auto scalar = unwrap(array.GetScalar(index));
    const std::string_view view = static_cast<const arrow::BaseBinaryScalar&>(*scalar).view();
    Json value{{"binary", true}};
    if (bytes == Bytes::in_base64) {
      value["base64"] = arrow::util::base64_encode(view);
    } else if (is_picture(view)) {
      value["picture"] = true;
    }
    return value;
  }
  std::string text = unwrap(array.GetScalar(index))->ToString();
  if (!arrow::is_numeric(type) && type != arrow::Type::BOOL) return text;
  return Json::accept(text) ? Json::parse(text) : Json();  // JSON has no NaN.
}

Json to_json(const arrow::Array& array, std::int64_t index, Bytes bytes) {
  if (array.IsNull(index)) return {};
  switch (array.type_id()) {
    case arrow::Type::STRING: return static_cast<const arrow::StringArray&>(array).GetView(index);
    case arrow::Type::INT32: return static_cast<const arrow::Int32Array&>(array).Value(index);
    case arrow::Type::INT64: return static_cast<const arrow::Int64Array&>(array).Value(index);
    case arrow::Type::LIST: return list_to_json<arrow::ListArray>(array, index, bytes);
    case arrow::Type::LARGE_LIST: return list_to_json<arrow::LargeListArray>(array, index, bytes);
    case arrow::Type::FIXED_SIZE_LIST:
      return list_to_json<arrow::FixedSizeListArray>(array, index, bytes);
    case arrow::Type::STRUCT:
      return struct_to_json(static_cast<const arrow::StructArray&>(array), index, bytes);
    case arrow::Type::MAP:
      return map_to_json(static_cast<const arrow::MapArray&>(array), index, bytes);
    case arrow::Type::DICTIONARY: {
      const auto& coded = static_cast<const arrow::DictionaryArray&>(array);
      return to_json(*coded.dictionary(), coded.GetValueIndex(index), bytes);
    }
    case arrow::Type::EXTENSION: {
      const auto& extended = static_cast<const arrow::ExtensionArray&>(array);
      const Json stored = to_json(*extended.storage(), index, bytes);
      const bool is_json = extended.extension_type()->extension_name() == "arrow.json";
      return is_json ? Json::parse(stored.get_ref<const std::string&>()) : stored;
    }
    default: return scalar_to_json(array, index, bytes);
  }
}

bool is_among(const std::string& name, std::span<char*> columns) {
  const auto letters = [](std::string text) {
    std::erase(text, ' ');
    for (char& letter : text)
      letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    return text;
  };
  return std::ranges::any_of(columns,
                             [&](const char* one) { return letters(one) == letters(name); });
}

// Fewer where they are large, as with pictures.
std::int64_t rows_at_once(const parquet::RowGroupMetaData& group) {
  constexpr std::int64_t most_bytes = 16 << 20;
  const std::int64_t row_bytes =
      group.total_byte_size() / std::max<std::int64_t>(group.num_rows(), 1);
  return std::clamp<std::int64_t>(most_bytes / std::max<std::int64_t>(row_bytes, 1), 1, 1024);
}

// It reads a page at a time, and nothing ahead.
std::unique_ptr<parquet::arrow::FileReader> open_file(const std::string& path) {
  parquet::ReaderProperties reading;
  reading.enable_buffered_stream();
  parquet::ArrowReaderProperties converting;
  converting.set_pre_buffer(false);
  parquet::arrow::FileReaderBuilder builder;
  const arrow::Status opened = builder.Open(unwrap(arrow::io::ReadableFile::Open(path)), reading);
  if (!opened.ok()) throw std::runtime_error(opened.message());
  return unwrap(builder.properties(converting)->Build());
}

void write_rows(const std::string& path, std::span<char*> binary_columns) {
  const auto file = open_file(path);
  for (int group = 0; group < file->num_row_groups(); ++group) {
    file->set_batch_size(rows_at_once(*file->parquet_reader()->metadata()->RowGroup(group)));
    const auto batches = unwrap(file->GetRecordBatchReader({group}));
    while (const std::shared_ptr<arrow::RecordBatch> batch = unwrap(batches->Next())) {
      std::vector<Bytes> bytes;
      for (const std::string& name : batch->schema()->field_names())
        bytes.push_back(is_among(name, binary_columns) ? Bytes::in_base64 : Bytes::left_out);
      for (std::int64_t index = 0; index < batch->num_rows(); ++index) {
        Json row = Json::object();
        for (int i = 0; i < batch->num_columns(); ++i) {
          row[batch->column_name(i)] = to_json(*batch->column(i), index, bytes[i]);
        }
        std::cout << row.dump() << '\n';
      }
    }
  }
  if (!std::cout.flush()) throw std::runtime_error("there is no room for its rows; set TMPDIR");
}

}  // namespace

int main(int count, char** words) {
  std::ios::sync_with_stdio(false);
  try {
    if (count < 2) throw std::runtime_error("usage: ftune-parquet FILE [COLUMN...]");
    write_rows(words[1], std::span(words, count).subspan(2));
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
