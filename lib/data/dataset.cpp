// A data set's bytes, in the machine's own byte order:
//
//   each example    the sizes of its row and its pictures, its length in tokens, its ids, its
//                   targets, its row, its pictures, its source
//   the offsets     of each example, and of their end
//   the fingerprint
//   the totals
#include "data/dataset.hpp"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "data/files/spool.hpp"
#include "data/pictures/stored.hpp"
#include "support/error.hpp"
#include "support/hash.hpp"

namespace ftune {
namespace {

using Offset = std::uint64_t;
using Length = std::uint32_t;
constexpr std::size_t fingerprint_size = 64;

template <typename Value>
std::string_view bytes_of(const Value* values, std::size_t count = 1) {
  return {reinterpret_cast<const char*>(values), count * sizeof(Value)};
}

void check(bool holds) {
  if (!holds)
    throw Error("the tokenized data is damaged. Delete ftune's cache of it, and run again");
}

// Copies values from the start of `bytes`, where they need not be aligned.
template <typename Value>
void take(std::string_view& bytes, Value* values, std::size_t count = 1) {
  check(count <= bytes.size() / sizeof(Value));
  if (count > 0) bytes.copy(reinterpret_cast<char*>(values), count * sizeof(Value));
  bytes.remove_prefix(count * sizeof(Value));
}

std::string_view take_last(std::string_view& bytes, std::size_t count, std::size_t size = 1) {
  check(count <= bytes.size() / size);
  const std::string_view last = bytes.substr(bytes.size() - count * size);
  bytes.remove_suffix(last.size());
  return last;
}

}  // namespace

Dataset::Dataset(std::shared_ptr<const MappedFile> file, std::string_view bytes)
    : file_(std::move(file)), bytes_(bytes), examples_(bytes) {
  std::string_view totals = take_last(examples_, sizeof totals_);
  take(totals, &totals_);
  check(totals_.examples >= 0);
  fingerprint_ = take_last(examples_, fingerprint_size);
  offsets_ = take_last(examples_, static_cast<std::size_t>(totals_.examples) + 1, sizeof(Offset));
}

struct Dataset::Stored {
  Length length = 0;
  std::string_view tokens;
  std::string_view row;
  std::string_view pictures;
  std::string_view source;
};

Dataset::Stored Dataset::stored(std::int64_t index) const {
  if (index < 0 || index >= size()) throw Error("there is no example {} of {}", index, size());
  std::string_view offsets = offsets_.substr(index * sizeof(Offset));
  Offset begin = 0;
  Offset end = 0;
  take(offsets, &begin);
  take(offsets, &end);
  check(begin <= end && end <= examples_.size());

  std::string_view bytes = examples_.substr(begin, end - begin);
  Length row_size = 0;
  Offset pictures_size = 0;
  Length length = 0;
  take(bytes, &row_size);
  take(bytes, &pictures_size);
  take(bytes, &length);
  const std::size_t token_bytes = length * (sizeof(std::int32_t) + sizeof(std::uint8_t));
  check(pictures_size <= bytes.size() && token_bytes + row_size <= bytes.size() - pictures_size);
  return {length, bytes.substr(0, token_bytes), bytes.substr(token_bytes, row_size),
          bytes.substr(token_bytes + row_size, pictures_size),
          bytes.substr(token_bytes + row_size + pictures_size)};
}

Example Dataset::operator[](std::int64_t index) const {
  auto [length, tokens, row, pictures, source] = stored(index);
  Example example{.ids = std::vector<std::int32_t>(length),
                  .is_target = std::vector<std::uint8_t>(length),
                  .source = std::string(source),
                  .pictures = unpack_pictures(pictures)};
  take(tokens, example.ids.data(), length);
  take(tokens, example.is_target.data(), length);
  return example;
}

std::string_view Dataset::row(std::int64_t index) const { return stored(index).row; }

struct DatasetWriter::State {
  Spool spool;
  Hash hash;
  std::vector<Offset> offsets{0};
  Dataset::Totals totals;
};

DatasetWriter::DatasetWriter() : state_(std::make_unique<State>()) {}
DatasetWriter::~DatasetWriter() = default;

// Checkpoints hold the hash, so what goes into it is part of their format.
void DatasetWriter::add(const Example& example, std::string_view row) {
  auto& [spool, hash, offsets, totals] = *state_;
  const auto length = static_cast<Length>(example.ids.size());
  const auto row_size = static_cast<Length>(row.size());
  const std::string pictures = pack_pictures(example.pictures);
  const Offset pictures_size = pictures.size();
  spool.write(bytes_of(&row_size));
  spool.write(bytes_of(&pictures_size));
  Offset end = offsets.back() + sizeof row_size + sizeof pictures_size + pictures_size +
               example.source.size();
  for (const std::string_view part : {bytes_of(&length), bytes_of(example.ids.data(), length),
                                      bytes_of(example.is_target.data(), length), row}) {
    spool.write(part);
    hash.add(part);
    end += part.size();
  }
  std::int64_t pixels = 0;
  for (const Picture& picture : example.pictures) {
    hash.add(picture.digest);
    for (const PictureView& view : picture.views) {
      hash.add(bytes_of(&view.size.height)).add(bytes_of(&view.size.width));
      pixels += view.size.area();
      totals.largest_view = std::max(totals.largest_view, view.size.area());
    }
  }
  totals.pictures += std::ssize(example.pictures);
  totals.most_picture_pixels = std::max(totals.most_picture_pixels, pixels);
  spool.write(pictures);
  spool.write(example.source);
  offsets.push_back(end);
  ++totals.examples;
  totals.longest = std::max<std::int64_t>(totals.longest, length);
  totals.tokens += length;
  totals.targets += example.target_count();
}

Dataset DatasetWriter::finish() && {
  auto& [spool, hash, offsets, totals] = *state_;
  for (const Offset& offset : offsets) spool.write(bytes_of(&offset));
  spool.write(hash.hex());
  spool.write(bytes_of(&totals));
  const auto file = std::make_shared<const MappedFile>(spool.map());
  return {file, file->bytes()};
}

}  // namespace ftune
