#include "data/files/text_file.hpp"

#include <algorithm>
#include <array>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#define ZLIB_CONST
#include <zlib.h>

#include "data/files/parquet.hpp"
#include "data/files/spool.hpp"
#include "support/encoding.hpp"
#include "support/error.hpp"

namespace ftune {
namespace {

using namespace std::string_view_literals;

constexpr std::size_t chunk = 1 << 20;

MappedFile gunzip(const MappedFile& file, const Path& path) {
  constexpr int with_gzip_header = 16 + MAX_WBITS;
  z_stream stream{};
  if (inflateInit2(&stream, with_gzip_header) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, decltype(&inflateEnd)> cleanup(&stream, inflateEnd);

  Spool text;
  std::string output(chunk, '\0');
  std::string_view rest = file.bytes();
  for (int status = Z_OK; status != Z_STREAM_END || !rest.empty();) {
    if (status == Z_STREAM_END) inflateReset(&stream);  // Files joined with `cat`.
    const std::string_view input = rest.substr(0, chunk);
    stream.next_in = reinterpret_cast<const Bytef*>(input.data());
    stream.avail_in = static_cast<uInt>(input.size());
    stream.next_out = reinterpret_cast<Bytef*>(output.data());
    stream.avail_out = chunk;
    status = inflate(&stream, Z_NO_FLUSH);
    if (status != Z_OK && status != Z_STREAM_END) {
      throw InputError("{}: the gzip data is {}. Copy or download the file again", path.string(),
                       status == Z_BUF_ERROR ? "cut short" : "damaged");
    }
    text.write(std::string_view(output).substr(0, chunk - stream.avail_out));
    file.release(input.substr(0, input.size() - stream.avail_in));
    rest.remove_prefix(input.size() - stream.avail_in);
  }
  return text.map();
}

MappedFile from_utf16(const MappedFile& file, const Path& path) {
  Spool text;
  std::int64_t line = 1;
  const bool is_whole =
      decode_text(file.bytes(), [&](std::string_view piece, std::string_view bytes) {
        text.write(piece);
        line += std::ranges::count(piece, '\n');
        file.release(bytes);
      });
  if (!is_whole)
    throw InputError("{}:{}: this is not valid UTF-16. Save the file again, as UTF-8",
                     path.string(), line);
  return text.map();
}

void refuse_other_kinds(std::string_view bytes, const Path& path) {
  constexpr std::string_view unpack = "Unpack it, or compress it with gzip";
  constexpr std::string_view convert =
      "Convert it to JSONL, as Python's datasets does with Dataset.to_json";
  constexpr auto kinds = std::to_array<std::array<std::string_view, 3>>({
      {"ARROW1\0"sv, "an Arrow file", convert},
      {"\xff\xff\xff\xff", "an Arrow file", convert},
      {"PK\x03\x04", "a zip archive or a spreadsheet", "Unpack it, or save it as CSV in UTF-8"},
      {"\xd0\xcf\x11\xe0", "a spreadsheet or a document", "Save it as CSV in UTF-8"},
      {"\x28\xb5\x2f\xfd", "compressed with Zstandard", unpack},
      {"\xfd\x37zXZ", "compressed with xz", unpack},
      {"BZh91AY", "compressed with bzip2", unpack},
      {"\xff\xfe\0\0"sv, "UTF-32 text", "Save it as UTF-8"},
      {"%PDF-", "a PDF document", "Save its text as JSONL"},
      {"version https://git-lfs", "a Git LFS pointer, not the data", "Run `git lfs pull`"},
  });
  for (const auto& [signature, kind, mend] : kinds) {
    if (bytes.starts_with(signature)) {
      throw InputError("{}: this is {}. {}", path.string(), kind, mend);
    }
  }
}

}  // namespace

MappedFile open_text(const Path& path, std::span<const std::string> binary_columns) {
  MappedFile file(path);
  if (file.bytes().starts_with("PAR1\x15")) return parquet_as_jsonl(path, binary_columns);
  if (file.bytes().starts_with("\x1f\x8b")) file = gunzip(file, path);
  const std::string_view bytes = file.bytes();
  refuse_other_kinds(bytes, path);
  if (is_utf16(bytes)) return from_utf16(file, path);
  if (bytes.substr(0, 2).find('\0') != std::string_view::npos) {
    throw InputError(
        "{}: this starts with a zero byte, as UTF-16 without a byte-order mark does. Save it as "
        "UTF-8",
        path.string());
  }
  return file;
}

}  // namespace ftune
