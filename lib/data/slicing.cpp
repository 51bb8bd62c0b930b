#include "data/slicing.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "data/numpy_shuffle.hpp"
#include "recipe/slice.hpp"
#include "support/error.hpp"
#include "support/strings.hpp"

namespace ftune {
namespace {

// For each file, until there are `enough` rows: whether each thing that its reader gives is one. A
// stray line among JSON objects isn't, so that it can't shift a slice.
std::vector<std::vector<bool>> find_rows(const DataSource& source, const HeaderTest& is_header,
                                         std::int64_t enough) {
  constexpr std::size_t rows_between_releases = 16'384;
  std::vector<std::vector<bool>> files;
  for (const DataFile& data : source.files) {
    if (enough == 0) break;
    RowFile file = open_rows(data, source.recipe, is_header);
    const bool is_jsonl = file.kind() == "JSONL";
    std::vector<bool>& is_row = files.emplace_back();
    for (std::optional<Row> row; enough > 0 && (row = file.next());) {
      is_row.push_back(!is_jsonl || row->text.starts_with('{'));
      if (is_row.back()) --enough;
      if (is_row.size() % rows_between_releases == 0) file.release();
    }
  }
  return files;
}

}  // namespace

std::vector<SlicedFile> slice_files(const DataSource& source, const HeaderTest& is_header) {
  std::vector<SlicedFile> files;
  const std::optional<Slice> slice = parse_split(source.recipe.split).value().slice;
  if (!slice) {
    for (const DataFile& file : source.files) files.push_back({file, std::nullopt});
    return files;
  }
  const std::optional<std::int64_t> seed = source.recipe.slice_seed;
  constexpr std::int64_t all = std::numeric_limits<std::int64_t>::max();
  const bool ends_early =
      !seed && slice->counts_from_start() && slice->to > slice->from.value_or(0);
  const std::vector<std::vector<bool>> is_row =
      find_rows(source, is_header, ends_early ? slice->to.value_or(all) : all);
  std::int64_t rows = 0;
  for (const std::vector<bool>& own : is_row) rows += std::count(own.begin(), own.end(), true);
  const auto [first, end] = slice->bounds(rows);
  if (first >= end) {
    throw InputError("{}.split: {} takes nothing of {}. Choose another slice", source.key,
                     source.recipe.split, count_of(rows, "row"));
  }

  std::vector<bool> is_taken(rows);
  const auto order = numpy_permutation(seed.value_or(0), seed ? rows : 0);
  for (std::int64_t place = first; place < end; ++place)
    is_taken[seed ? order[place] : place] = true;
  for (std::size_t i = 0, next = 0; i < is_row.size(); ++i) {
    std::vector<bool> own;
    std::size_t needed = 0;
    for (const bool counts : is_row[i]) {
      own.push_back(!counts || is_taken[next++]);  // A stray line is still reported as bad.
      if (counts && own.back()) needed = own.size();
    }
    own.resize(needed);
    if (needed > 0) files.push_back({source.files[i], std::move(own)});
  }
  return files;
}

RowFile open_slice(const SlicedFile& sliced, const DatasetRecipe& source, HeaderTest is_header) {
  RowFile file = open_rows(sliced.file, source, std::move(is_header));
  if (sliced.is_taken) file.keep_only(*sliced.is_taken);
  return file;
}

}  // namespace ftune
