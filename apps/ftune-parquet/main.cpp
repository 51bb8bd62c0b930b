// ftune-parquet FILE: writes a Parquet file's rows as JSONL. ftune runs it as a child, so that it
// needs Apache Arrow's 50 MB of libraries only when it is given such a file.
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/io/file.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <arrow/util/base64.h>
#include <nlohmann/json.hpp>
#include <parquet/arrow/reader.h>

namespace {

using Json = nlohmann::ordered_json;

template <typename Value>
Value unwrap(arrow::Result<Value> result) {
  if (!result.ok()) throw std::runtime_error(result.status().message());
  return std::move(result).ValueUnsafe();
}

Json to_json(const arrow::Array& array, std::int64_t index);

template <typename List>
Json list_to_json(const arrow::Array& array, std::int64_t index) {
  const auto& lists = static_cast<const List&>(array);
  Json items = Json::array();
  for (std::int64_t i = 0; i < lists.value_length(index); ++i) {
    items.push_back(to_json(*lists.values(), lists.value_offset(index) + i));
  }
  return items;
}

// A column has one type, so each row has the fields of all others, as nulls. Left in, they would
// give each tool the other tools' parameters.
Json struct_to_json(const arrow::StructArray& structs, std::int64_t index) {
  Json object = Json::object();
  for (int i = 0; i < structs.num_fields(); ++i) {
    Json value = to_json(*structs.field(i), index);
    if (!value.is_null()) object[structs.type()->field(i)->name()] = std::move(value);
  }
  return object;
}

Json map_to_json(const arrow::MapArray& maps, std::int64_t index) {
  Json object = Json::object();
  for (std::int64_t i = maps.value_offset(index); i < maps.value_offset(index + 1); ++i) {
    object[unwrap(maps.keys()->GetScalar(i))->ToString()] = to_json(*maps.items(), i);
  }
  return object;
}

// Only a picture's bytes are of use.
Json binary_to_json(std::string_view bytes) {
  Json binary{{"binary", true}};
  if (bytes.starts_with("\xff\xd8\xff") || bytes.starts_with("\x89PNG") ||
      (bytes.size() >= 12 && bytes.substr(8, 4) == "WEBP")) {
    binary["base64"] = arrow::util::base64_encode(bytes);
  }
  return binary;
}

Json scalar_to_json(const arrow::Array& array, std::int64_t index) {
  const arrow::Type::type type = array.type_id();
  if (arrow::is_binary(type) || type == arrow::Type::FIXED_SIZE_BINARY) {
    const auto scalar = unwrap(array.GetScalar(index));
    return binary_to_json(static_cast<const arrow::BaseBinaryScalar&>(*scalar).view());
  }
  std::string text = unwrap(array.GetScalar(index))->ToString();
  if (!arrow::is_numeric(type) && type != arrow::Type::BOOL) return text;
  return Json::accept(text) ? Json::parse(text) : Json();  // JSON has no NaN.
}

Json to_json(const arrow::Array& array, std::int64_t index) {
  if (array.IsNull(index)) return {};
  switch (array.type_id()) {
    case arrow::Type::STRING: return static_cast<const arrow::StringArray&>(array).GetView(index);
    case arrow::Type::INT32: return static_cast<const arrow::Int32Array&>(array).Value(index);
    case arrow::Type::INT64: return static_cast<const arrow::Int64Array&>(array).Value(index);
    case arrow::Type::LIST: return list_to_json<arrow::ListArray>(array, index);
    case arrow::Type::LARGE_LIST: return list_to_json<arrow::LargeListArray>(array, index);
    case arrow::Type::FIXED_SIZE_LIST: return list_to_json<arrow::FixedSizeListArray>(array, index);
    case arrow::Type::STRUCT:
      return struct_to_json(static_cast<const arrow::StructArray&>(array), index);
    case arrow::Type::MAP: return map_to_json(static_cast<const arrow::MapArray&>(array), index);
    case arrow::Type::DICTIONARY: {
      const auto& coded = static_cast<const arrow::DictionaryArray&>(array);
      return to_json(*coded.dictionary(), coded.GetValueIndex(index));
    }
    case arrow::Type::EXTENSION: {
      const auto& extended = static_cast<const arrow::ExtensionArray&>(array);
      const Json stored = to_json(*extended.storage(), index);
      const bool is_json = extended.extension_type()->extension_name() == "arrow.json";
      return is_json ? Json::parse(stored.get_ref<const std::string&>()) : stored;
    }
    default: return scalar_to_json(array, index);
  }
}

void write_rows(const std::string& path) {
  constexpr std::int64_t rows_at_once = 1024;
  const auto file = unwrap(parquet::arrow::OpenFile(unwrap(arrow::io::ReadableFile::Open(path)),
                                                    arrow::default_memory_pool()));
  file->set_batch_size(rows_at_once);
  // Asked for all groups at once, Arrow would read the whole file ahead.
  for (int group = 0; group < file->num_row_groups(); ++group) {
    const auto batches = unwrap(file->GetRecordBatchReader({group}));
    while (const std::shared_ptr<arrow::RecordBatch> batch = unwrap(batches->Next())) {
      for (std::int64_t index = 0; index < batch->num_rows(); ++index) {
        Json row = Json::object();
        for (int i = 0; i < batch->num_columns(); ++i) {
          row[batch->column_name(i)] = to_json(*batch->column(i), index);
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
    if (count != 2) throw std::runtime_error("usage: ftune-parquet FILE");
    write_rows(words[1]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
