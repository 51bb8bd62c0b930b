#include "parallel/token_dispatcher.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include <ATen/ops/empty.h>
#include <ATen/ops/index_select.h>
#include <ATen/ops/zeros.h>

#include "tensor/arena.hpp"
#include "tensor/device.hpp"

namespace ftune {
namespace {

using std::int64_t;
using Numbers = std::vector<int64_t>;

constexpr int64_t kWaveOnGpu = 32'768;
constexpr int64_t kWaveOnCpu = 256;

// Of those that ranks want, the highest is done first.
enum Wish : std::uint8_t { kNothing, kBackward, kForward };

Wish wish_of(const DispatchBuffer& dispatched) {
  if (!dispatched.rows.defined()) return kNothing;
  return dispatched.is_backward() ? kBackward : kForward;
}

void append(Numbers& numbers, Tile more) {
  numbers.resize(numbers.size() + more.rows);
  std::iota(numbers.end() - more.rows, numbers.end(), more.first);
}

Tile overlap(Tile one, int64_t first, int64_t end) {
  first = std::max(first, one.first);
  return {first, std::max<int64_t>(0, std::min(end, one.first + one.rows) - first)};
}

Tensor rows_like(const Tensor& tensor, int64_t rows) {
  return scratch({rows, tensor.size(1)}, tensor.options());
}

Tensor picked(const Tensor& tensor, const Tensor& rows) {
  Tensor result = rows_like(tensor, rows.size(0));
  return tensor.is_meta() ? result : at::index_select_out(result, tensor, 0, rows);
}

void place_rows(const Tensor& source, const Tensor& into, const Tensor& rows) {
  if (!into.is_meta()) into.index_copy_(0, rows, source);
}

}  // namespace

struct TokenDispatcher::Wave {
  Tensor outgoing;  // Which of this rank's rows leave,
  Numbers sent;     // and how many for each rank.
  Numbers received;
  Tensor sorted;  // The rows that arrive, by expert,
  Tensor ends;    // and where each of this rank's experts ends among them.
};

TokenDispatcher::TokenDispatcher(ProcessGroup group, at::TensorOptions options)
    : rank_info_(group.rank_info),
      communicator_(std::move(group.communicator)),
      options_(options),
      quota_(std::max<int64_t>(
          1, (options.device().is_cpu() ? kWaveOnCpu : kWaveOnGpu) / rank_info_.ranks)) {}

void TokenDispatcher::serve(int64_t unit) const {
  if (services_.contains(unit)) take_part(unit, {});
}

DispatchBuffer TokenDispatcher::nothing(const Service& service, bool is_backward) const {
  const Tensor rows = at::empty({0, service.width}, options_);
  const Tensor by_row = rows.new_empty({0, 1}, at::kFloat);
  return {{}, rows, is_backward ? rows : Tensor(), by_row, by_row};
}

void TokenDispatcher::take_part(int64_t unit, const DispatchBuffer& own) const {
  if (options_.device().is_meta()) return;
  const Service& service = services_.at(unit);
  const Wish wish = wish_of(own);
  const Tensor said = at::zeros({1 + service.experts}, options_.dtype(at::kLong));
  said[0].fill_(static_cast<int64_t>(wish));
  if (wish != kNothing) said.slice(0, 1).copy_(own.ends);

  while (true) {
    Tensor heard = said.new_empty({rank_info_.ranks, said.numel()});
    communicator_.all_gather(heard.view(-1), said)();
    heard = heard.cpu();
    const auto agreed = heard.select(1, 0).max().item<int64_t>();
    if (agreed == kNothing) return;

    Manifests manifests;
    int64_t longest = 0;
    for (const Tensor& line : heard.unbind()) {
      const auto* words = line.const_data_ptr<int64_t>();
      Numbers& ends = manifests.emplace_back(line.numel());
      if (words[0] == agreed) std::copy_n(words + 1, service.experts, ends.begin() + 1);
      for (int64_t each = service.experts / rank_info_.ranks, e = 0; e < service.experts; e += each)
        longest = std::max(longest, ends[e + each] - ends[e]);
    }
    const DispatchBuffer dispatched = wish == agreed ? own : nothing(service, agreed == kBackward);
    outside_arena([&] {
      for (int64_t number = 0; number * quota_ < longest; ++number)
        run(plan_wave(manifests, number), service, dispatched);
    });
    if (wish == agreed) return;
  }
}

TokenDispatcher::Wave TokenDispatcher::plan_wave(const Manifests& manifests, int64_t number) const {
  const int64_t each = (std::ssize(manifests.front()) - 1) / rank_info_.ranks;
  const auto rows_between = [&](int64_t from, int64_t to) {
    const Numbers& ends = manifests[from];
    return overlap({ends[to * each] + number * quota_, quota_}, 0, ends[(to + 1) * each]);
  };
  Wave wave;
  Numbers outgoing;
  for (int64_t other = 0; other < rank_info_.ranks; ++other) {
    append(outgoing, rows_between(rank_info_.rank, other));
    wave.sent.push_back(rows_between(rank_info_.rank, other).rows);
    wave.received.push_back(rows_between(other, rank_info_.rank).rows);
  }

  Numbers sorted;
  Numbers ends;
  for (int64_t expert = rank_info_.rank * each; expert < (rank_info_.rank + 1) * each; ++expert) {
    for (int64_t from = 0, arrived = 0; from < rank_info_.ranks; arrived += wave.received[from++]) {
      const Tile all = rows_between(from, rank_info_.rank);
      const Tile its = overlap(all, manifests[from][expert], manifests[from][expert + 1]);
      append(sorted, {arrived + its.first - all.first, its.rows});
    }
    ends.push_back(std::ssize(sorted));
  }
  wave.outgoing = upload(outgoing, options_.device());
  wave.sorted = upload(sorted, options_.device());
  wave.ends = upload(ends, options_.device());
  return wave;
}

void TokenDispatcher::run(const Wave& wave, const Service& service,
                          const DispatchBuffer& own) const {
  const int64_t rows = wave.sorted.size(0);
  const auto all_to_all = [&](const Tensor& leaving, const Numbers& sent, const Numbers& received) {
    Tensor arriving = rows_like(leaving, std::reduce(received.begin(), received.end()));
    if (!leaving.is_meta()) communicator_.all_to_all(arriving, received, leaving, sent)();
    return arriving;
  };
  const auto bring = [&](const Tensor& all) {
    return picked(all_to_all(picked(all, wave.outgoing), wave.sent, wave.received), wave.sorted);
  };
  const auto take_back = [&](const Tensor& results, const Tensor& all) {
    const Tensor as_they_came = rows_like(results, rows);
    place_rows(results, as_they_came, wave.sorted);
    place_rows(all_to_all(as_they_came, wave.received, wave.sent), all, wave.outgoing);
  };

  DispatchBuffer dispatched{wave.ends, bring(own.rows)};
  if (own.is_backward()) {
    dispatched.gradient = bring(own.gradient);
    dispatched.gate_gradients = rows_like(own.gate_gradients, rows);
    if (service.takes_scales) dispatched.scales = bring(own.scales);
  }
  if (rows > 0) service.work(dispatched);
  if (!own.is_backward()) return take_back(dispatched.rows, own.rows);
  take_back(dispatched.gradient, own.gradient);
  take_back(dispatched.gate_gradients, own.gate_gradients);
}

Traffic TokenDispatcher::traffic(bool training) const {
  const Numbers quotas(rank_info_.ranks, quota_);
  const Tensor rows = at::empty({rank_info_.ranks * quota_}, options_.dtype(at::kLong));
  Traffic traffic;
  for (const auto& entry : services_) {
    const Service& service = entry.second;
    const Wave wave{rows, quotas, quotas, rows,
                    rows.new_empty({service.experts / rank_info_.ranks})};
    const Tensor inputs = at::empty({rows.size(0), service.width}, options_);
    const Tensor by_row = inputs.new_empty({rows.size(0), 1}, at::kFloat);
    const DispatchBuffer own{{}, inputs, training ? inputs : Tensor(), by_row, by_row};
    traffic.buffers = std::max(traffic.buffers,
                               peak_live_bytes(record_scratch([&] { run(wave, service, own); })));
    const int64_t trips = training ? 5 : 2;  // Inputs and outputs; inputs and both gradients.
    traffic.sent_each_token += trips * service.chosen * service.width * inputs.element_size() *
                               (rank_info_.ranks - 1) / rank_info_.ranks;
  }
  return traffic;
}

}  // namespace ftune
