#include "tensor/batch.hpp"

#include <algorithm>
#include <utility>

#include "tensor/device.hpp"

namespace ftune {
namespace {

// The ascending `rows`, and then the lowest others, until there are at least `count`.
std::vector<std::int64_t> with_filler(std::vector<std::int64_t> rows, std::int64_t count) {
  const std::int64_t given = std::ssize(rows);
  for (std::int64_t row = 0; std::ssize(rows) < count; ++row) {
    if (!std::binary_search(rows.begin(), rows.begin() + given, row)) rows.push_back(row);
  }
  return rows;
}

}  // namespace

Segments::Segments(std::vector<std::int32_t> boundaries, at::Device device)
    : starts(std::move(boundaries)), device_starts(upload(starts, device)) {}

Batch Batch::to(at::Device device) const {
  Batch copy = *this;
  move_to(device,
          {&copy.ids, &copy.positions, &copy.row_keys, &copy.rows.device_starts,
           &copy.keys.device_starts, &copy.keys.sources, &copy.pictures.grid_positions,
           &copy.pictures.reach, &copy.lagging_positions, &copy.last_rows, &copy.last_row_keys});
  return copy;
}

Batch pack(std::span<const Example> examples, at::Device device, RandomKey key,
           std::span<const std::int64_t> numbers) {
  std::vector<std::int64_t> ids;
  std::vector<std::int64_t> positions;
  std::vector<std::int64_t> row_keys;
  std::vector<std::int64_t> target_rows;
  std::vector<std::int64_t> target_ids;
  std::vector<std::int32_t> starts{0};
  PicturePacker pictures;
  for (const Example& example : examples) {
    const std::int64_t index = &example - examples.data();
    const RandomKey example_key = key.with(numbers.empty() ? index : numbers[index]);
    for (std::int64_t position = 0; position < std::ssize(example.ids); ++position) {
      if (position > 0 && example.is_target[position] != 0) {
        target_rows.push_back(std::ssize(ids) - 1);
        target_ids.push_back(example.ids[position]);
      }
      ids.push_back(example.ids[position]);
      positions.push_back(position);
      row_keys.push_back(static_cast<std::int64_t>(example_key.bits(position)));
    }
    pictures.add(example.pictures, {0, std::ssize(example.ids)});
    starts.push_back(static_cast<std::int32_t>(ids.size()));
  }
  const Segments segments(std::move(starts), device);
  const bool may_be_replayed = device.is_cuda() && std::ssize(ids) <= kLongestReplayed;
  const auto last_rows = with_filler(target_rows, may_be_replayed ? std::ssize(ids) : 1);
  std::vector<std::int64_t> last_row_keys;
  last_row_keys.reserve(last_rows.size());
  for (const std::int64_t row : last_rows) last_row_keys.push_back(row_keys.at(row));
  return {.ids = upload(ids, device),
          .positions = upload(positions, device),
          .row_keys = upload(row_keys, device),
          .rows = segments,
          .keys = segments,
          .target_rows = upload(target_rows, device),
          .target_ids = upload(target_ids, device),
          .pictures = pictures.finish(device),
          .key = key,
          .last_rows = upload(last_rows, device),
          .last_row_keys = upload(last_row_keys, device)};
}

Batch pack_shared(std::span<const Branch> branches, at::Device device) {
  std::vector<std::int64_t> ids;
  std::vector<std::int64_t> positions;
  std::vector<std::int64_t> sources;
  std::vector<std::int64_t> target_rows;
  std::vector<std::int64_t> target_ids;
  std::vector<std::int32_t> row_starts{0};
  std::vector<std::int32_t> key_starts{0};
  const auto add_row = [&](std::int32_t id, std::int64_t position) {
    sources.push_back(std::ssize(ids));
    ids.push_back(id);
    positions.push_back(position);
  };
  const auto predict = [&](std::int32_t id) {
    target_rows.push_back(std::ssize(ids) - 1);
    target_ids.push_back(id);
  };
  const auto end_segment = [&] {
    row_starts.push_back(static_cast<std::int32_t>(ids.size()));
    key_starts.push_back(static_cast<std::int32_t>(sources.size()));
  };

  const std::int32_t* shared_prompt = nullptr;
  std::int64_t parent = 0;  // Its first row.
  PicturePacker packer;
  for (const auto& [prompt, targets, is_target, pictures] : branches) {
    const std::int64_t shared = std::ssize(prompt) - 1;
    if (std::exchange(shared_prompt, prompt.data()) != prompt.data() && shared > 0) {
      parent = std::ssize(ids);
      for (std::int64_t i = 0; i < shared; ++i) {
        add_row(prompt[i], i);
        if (!is_target.empty() && is_target[i + 1] != 0) predict(prompt[i + 1]);
      }
      packer.add(pictures, {0, shared});
      end_segment();
    }
    for (std::int64_t i = 0; i < shared; ++i) sources.push_back(parent + i);
    for (std::int64_t i = 0; i < std::ssize(targets); ++i) {
      add_row(i == 0 ? prompt.back() : targets[i - 1], shared + i);
      if (is_target.empty() || is_target[shared + i + 1] != 0) predict(targets[i]);
    }
    packer.add(pictures, {shared, std::ssize(targets)});
    end_segment();
  }
  Segments keys(std::move(key_starts), device);
  keys.sources = upload(sources, device);
  return {.ids = upload(ids, device),
          .positions = upload(positions, device),
          .rows = Segments(std::move(row_starts), device),
          .keys = keys,
          .target_rows = upload(target_rows, device),
          .target_ids = upload(target_ids, device),
          .pictures = packer.finish(device),
          .last_rows = upload(with_filler(target_rows, 1), device)};
}

}  // namespace ftune
