#include "rollout/footprint.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "engine/passes.hpp"
#include "ops/matmul.hpp"
#include "ops/spans.hpp"
#include "ops/trace.hpp"
#include "tensor/arena.hpp"

namespace ftune {
namespace {

std::int64_t bytes_of_states(const CacheShape& shape, std::int64_t sequences) {
  return round_up((kSpareSlots + sequences) * shape.state_elements * std::int64_t{sizeof(float)},
                  512);
}

// Rows are padded, because a vocabulary can have any size.
std::int64_t product_stride(const Model& model) {
  return round_up(model.description.vocabulary, ops::row_alignment(model.head.weight.options()));
}

// Beside others, a sequence may be preempted, and is then prefilled with all that it had sampled.
std::int64_t prefill_tokens_for(const RolloutShape& shape) {
  if (shape.most_sequences == 1 && !shape.has_partner) return shape.longest_prompt;
  return std::max(shape.longest_prompt + shape.longest_completion,
                  std::min(kPrefillTile, shape.most_sequences * shape.longest_prompt));
}

// In fp32 attention has no kernel, and copies a sequence's keys and values for each row.
std::int64_t extension_tokens_for(const RolloutShape& shape, at::ScalarType type) {
  return type == at::kFloat ? std::max<std::int64_t>(shape.most_sequences, 16) : 256;
}

Batch blank_batch(std::int64_t tokens, std::int64_t segments) {
  std::vector<Example> examples;
  for (std::int64_t i = 0; i < segments; ++i) {
    const std::int64_t length = tokens * (i + 1) / segments - tokens * i / segments;
    examples.push_back({std::vector<std::int32_t>(length), std::vector<std::uint8_t>(length)});
  }
  return pack(examples, at::kMeta);
}

// Cuts `bytes` off the front of `memory`.
Tensor take(Tensor& memory, std::int64_t bytes) {
  return std::exchange(memory, memory.slice(0, bytes)).narrow(0, 0, bytes);
}

}  // namespace

std::vector<ops::KvCache> pages_in(std::vector<Tensor> memory, const Model& model,
                                   std::int64_t pages) {
  const std::int64_t slots = pages * kernels::kPageTokens;
  std::vector<ops::KvCache> by_block;
  for (const auto& block : model.blocks) {
    const CacheShape shape = block->cache_shape();
    const auto next = [&] {
      return take(memory[model.partition_of_block(std::ssize(by_block))],
                  slots * shape.kv_heads * shape.head_size * model.head.weight.element_size())
          .view(model.head.weight.scalar_type())
          .view({slots, shape.kv_heads, shape.head_size});
    };
    by_block.push_back(shape.kv_heads > 0 ? ops::KvCache{next(), next()} : ops::KvCache());
  }
  return by_block;
}

std::vector<Tensor> states_in(std::vector<Tensor> memory, const Model& model,
                              std::int64_t sequences) {
  const std::int64_t slots = kSpareSlots + sequences;
  std::vector<Tensor> by_block;
  for (const auto& block : model.blocks) {
    const CacheShape shape = block->cache_shape();
    const std::int64_t bytes = bytes_of_states(shape, sequences);
    const Tensor part = take(memory[model.partition_of_block(std::ssize(by_block))], bytes);
    by_block.push_back(
        bytes > 0
            ? part.view(at::kFloat).narrow(0, 0, slots * shape.state_elements).view({slots, -1})
            : Tensor());
  }
  return by_block;
}

Tensor products_in(const Tensor& memory, const Model& model, std::int64_t rows) {
  return memory.narrow(0, 0, rows * product_stride(model) * model.head.weight.element_size())
      .view(model.head.weight.scalar_type())
      .view({rows, -1})
      .narrow(1, 0, model.description.vocabulary);
}

Footprint::Footprint(const Model& meta_model, const RolloutShape& shape)
    : partitions(meta_model.partitions().size()),
      prefill_tokens(prefill_tokens_for(shape)),
      prefill_segments(std::min({shape.most_sequences, prefill_tokens, std::int64_t{16}})),
      table_width(pages_for(shape.longest_prompt - 1) + pages_for(shape.longest_completion)),
      least_pages(kSparePages + table_width) {
  meta_model.description.check_length(shape.longest_prompt + shape.longest_completion,
                                      "Shorten the prompts, or allow fewer new tokens");
  // One prompt more than full groups need lets a group start while others are ending.
  const std::int64_t groups = round_up(shape.most_sequences, shape.group) / shape.group;
  ample_pages = kSparePages + shape.most_sequences * pages_for(shape.longest_completion) +
                std::min(groups + 1, shape.most_sequences) * pages_for(shape.longest_prompt - 1);

  const Tensor& weight = meta_model.head.weight;
  partitions.front().product_bytes =
      shape.most_sequences * product_stride(meta_model) * weight.element_size();
  for (std::int64_t index = 0; const auto& block : meta_model.blocks) {
    Share& partition = partitions[meta_model.partition_of_block(index++)];
    const CacheShape cache = block->cache_shape();
    partition.page_bytes +=
        2 * kernels::kPageTokens * cache.kv_heads * cache.head_size * weight.element_size();
    partition.state_bytes += bytes_of_states(cache, shape.most_sequences);
  }

  const auto is_recurrent = [](const Share& partition) { return partition.state_bytes > 0; };
  if (shape.has_partner && std::ranges::none_of(partitions, is_recurrent))
    extension_tokens = std::min(extension_tokens_for(shape, weight.scalar_type()), prefill_tokens);

  const std::vector<Tensor> memory(partitions.size(), weight.new_empty({bytes(1)}, at::kByte));
  const std::vector<ops::KvCache> pages = pages_in(memory, meta_model, 1);
  const std::vector<Tensor> states = states_in(memory, meta_model, shape.most_sequences);
  const auto cache_for = [&](const Batch& batch, bool decoding) {
    const std::int64_t rows = batch.tokens();
    const ops::PageTable table{batch.ids.new_empty({rows, table_width}), batch.ids,
                               batch.ids.new_empty({ops::SpanLimits(rows).table_size})};
    return Cache{pages, table, decoding, states,
                 batch.ids.narrow(0, 0, decoding ? rows : prefill_segments)};
  };
  const auto record_step = [&](std::int64_t rows) {
    const Batch batch = blank_batch(rows, 1);
    return lay_out(record_scratch([&] {
      passes::next_products(meta_model, batch, cache_for(batch, /*decoding=*/true),
                            products_in(memory.front(), meta_model, rows));
    }));
  };
  const auto record_extension = [&](std::int64_t rows) {
    const Batch batch = blank_batch(rows, 1);
    const Cache cache = cache_for(batch, /*decoding=*/true);
    return lay_out(record_scratch([&] { LayerLoop(meta_model, batch, rows).infer(&cache); }));
  };
  prefill_reference_bytes = ops::most_reference_bytes([&] {
    const Batch batch = blank_batch(prefill_tokens, prefill_segments);
    const Cache cache = cache_for(batch, /*decoding=*/false);
    prefill =
        lay_out(record_scratch([&] { LayerLoop(meta_model, batch, kPrefillTile).infer(&cache); }));
    if (extension_tokens == 0) return;
    short_extension = record_extension(std::min(extension_tokens, ops::kFewRows));
    long_extension = record_extension(extension_tokens);
  });
  step_reference_bytes = ops::most_reference_bytes([&] {
    short_step = record_step(std::min(shape.most_sequences, ops::kFewRows));
    long_step =
        shape.most_sequences > ops::kFewRows ? record_step(shape.most_sequences) : short_step;
  });
  for (std::int64_t partition = 0; partition < std::ssize(partitions); ++partition) {
    partitions[partition].scratch_bytes =
        std::max({prefill.size(partition), short_step.size(partition), long_step.size(partition),
                  short_extension.size(partition), long_extension.size(partition)});
  }
}

std::vector<std::int64_t> Footprint::shares(std::int64_t pages) const {
  std::vector<std::int64_t> each(partitions.size());
  std::ranges::transform(partitions, each.begin(),
                         [&](const Share& partition) { return partition.bytes(pages); });
  return each;
}

std::int64_t Footprint::bytes(std::int64_t pages) const {
  const std::vector<std::int64_t> each = shares(pages);
  return std::reduce(each.begin(), each.end());
}

std::int64_t Footprint::pages_within(const std::vector<std::int64_t>& rooms) const {
  std::int64_t pages = ample_pages;
  for (std::size_t partition = 0; partition < partitions.size(); ++partition) {
    if (partitions[partition].page_bytes == 0) continue;
    pages = std::min(pages, (rooms[partition] - partitions[partition].bytes(0)) /
                                partitions[partition].page_bytes);
  }
  return std::max(pages, least_pages);
}

std::int64_t Footprint::pages_in_all(std::int64_t room) const {
  const std::int64_t page = bytes(1) - bytes(0);
  return page > 0 ? std::clamp((room - bytes(0)) / page, least_pages, ample_pages) : ample_pages;
}

std::vector<Tensor> Footprint::for_states(at::TensorList memory) const {
  std::vector<Tensor> rest = memory.vec();
  for (std::size_t partition = 0; partition < partitions.size(); ++partition)
    take(rest[partition],
         partitions[partition].scratch_bytes + partitions[partition].product_bytes);
  return rest;
}

std::vector<Tensor> Footprint::for_pages(at::TensorList memory) const {
  std::vector<Tensor> rest = memory.vec();
  for (std::size_t partition = 0; partition < partitions.size(); ++partition)
    take(rest[partition], partitions[partition].bytes(0));
  return rest;
}

}  // namespace ftune
