#include "tensor/batch.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "tensor/device.hpp"

namespace ftune {

Segments::Segments(std::vector<std::int32_t> boundaries, at::Device device)
    : starts(std::move(boundaries)), device_starts(upload(starts, device)) {
  for (std::size_t i = 1; i < starts.size(); ++i) {
    longest = std::max<std::int64_t>(longest, starts[i] - starts[i - 1]);
  }
}

Batch pack(std::span<const Example> examples, at::Device device, RandomKey key,
           std::int64_t first_number) {
  std::vector<std::int64_t> ids;
  std::vector<std::int64_t> positions;
  std::vector<std::int64_t> row_keys;
  std::vector<std::int64_t> target_rows;
  std::vector<std::int64_t> target_ids;
  std::vector<std::int32_t> starts{0};
  for (const Example& example : examples) {
    const RandomKey example_key = key.with(first_number++);
    for (std::int64_t position = 0; position < std::ssize(example.ids); ++position) {
      if (position > 0 && example.is_target[position] != 0) {
        target_rows.push_back(std::ssize(ids) - 1);
        target_ids.push_back(example.ids[position]);
      }
      ids.push_back(example.ids[position]);
      positions.push_back(position);
      row_keys.push_back(static_cast<std::int64_t>(example_key.bits(position)));
    }
    starts.push_back(static_cast<std::int32_t>(ids.size()));
  }
  const Segments segments(std::move(starts), device);
  return {.ids = upload(ids, device),
          .positions = upload(positions, device),
          .row_keys = upload(row_keys, device),
          .rows = segments,
          .keys = segments,
          .target_rows = upload(target_rows, device),
          .target_ids = upload(target_ids, device)};
}

Batch continuation(std::span<const std::int32_t> ids, std::int64_t cached, at::Device device) {
  const auto count = static_cast<std::int32_t>(ids.size());
  std::vector<std::int64_t> positions(ids.size());
  std::iota(positions.begin(), positions.end(), cached);
  return {.ids = upload(std::vector<std::int64_t>(ids.begin(), ids.end()), device),
          .positions = upload(positions, device),
          .rows = Segments({0, count}, device),
          .keys = Segments({0, static_cast<std::int32_t>(cached) + count}, device)};
}

}  // namespace ftune
