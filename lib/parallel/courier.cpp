#include "parallel/courier.hpp"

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

Wish wish_of(const Parcel& parcel) {
  if (!parcel.rows.defined()) return kNothing;
  return parcel.goes_back() ? kBackward : kForward;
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

struct Courier::Wave {
  Tensor outgoing;  // Which of this rank's rows leave,
  Numbers sent;     // and how many for each rank.
  Numbers received;
  Tensor sorted;  // The rows that arrive, by expert,
  Tensor ends;    // and where each of this rank's experts ends among them.
};

Courier::Courier(Circle group, at::TensorOptions options)
    : seat_(group.seat),
      channel_(std::move(group.channel)),
      options_(options),
      quota_(std::max<int64_t>(
          1, (options.device().is_cpu() ? kWaveOnCpu : kWaveOnGpu) / seat_.ranks)) {}

void Courier::serve(int64_t unit) const {
  if (services_.contains(unit)) take_part(unit, {});
}

Parcel Courier::nothing(const Service& service, bool goes_back) const {
  const Tensor rows = at::empty({0, service.width}, options_);
  return {{}, rows, goes_back ? rows : Tensor(), rows.new_empty({0, 1}, at::kFloat)};
}

void Courier::take_part(int64_t unit, const Parcel& own) const {
  if (options_.device().is_meta()) return;
  const Service& service = services_.at(unit);
  const Wish wish = wish_of(own);
  const Tensor said = at::zeros({1 + service.experts}, options_.dtype(at::kLong));
  said[0].fill_(static_cast<int64_t>(wish));
  if (wish != kNothing) said.slice(0, 1).copy_(own.ends);

  while (true) {
    Tensor heard = said.new_empty({seat_.ranks, said.numel()});
    channel_.gather(heard.view(-1), said)();
    heard = heard.cpu();
    const auto agreed = heard.select(1, 0).max().item<int64_t>();
    if (agreed == kNothing) return;

    Manifests manifests;
    int64_t longest = 0;
    for (const Tensor& line : heard.unbind()) {
      const auto* words = line.const_data_ptr<int64_t>();
      Numbers& ends = manifests.emplace_back(line.numel());
      if (words[0] == agreed) std::copy_n(words + 1, service.experts, ends.begin() + 1);
      for (int64_t each = service.experts / seat_.ranks, e = 0; e < service.experts; e += each)
        longest = std::max(longest, ends[e + each] - ends[e]);
    }
    const Parcel parcel = wish == agreed ? own : nothing(service, agreed == kBackward);
    outside_arena([&] {
      for (int64_t number = 0; number * quota_ < longest; ++number)
        run(plan_wave(manifests, number), service, parcel);
    });
    if (wish == agreed) return;
  }
}

Courier::Wave Courier::plan_wave(const Manifests& manifests, int64_t number) const {
  const int64_t each = (std::ssize(manifests.front()) - 1) / seat_.ranks;
  const auto rows_between = [&](int64_t from, int64_t to) {
    const Numbers& ends = manifests[from];
    return overlap({ends[to * each] + number * quota_, quota_}, 0, ends[(to + 1) * each]);
  };
  Wave wave;
  Numbers outgoing;
  for (int64_t other = 0; other < seat_.ranks; ++other) {
    append(outgoing, rows_between(seat_.rank, other));
    wave.sent.push_back(rows_between(seat_.rank, other).rows);
    wave.received.push_back(rows_between(other, seat_.rank).rows);
  }

  Numbers sorted;
  Numbers ends;
  for (int64_t expert = seat_.rank * each; expert < (seat_.rank + 1) * each; ++expert) {
    for (int64_t from = 0, arrived = 0; from < seat_.ranks; arrived += wave.received[from++]) {
      const Tile all = rows_between(from, seat_.rank);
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

void Courier::run(const Wave& wave, const Service& service, const Parcel& own) const {
  const int64_t rows = wave.sorted.size(0);
  const auto trade = [&](const Tensor& leaving, const Numbers& sent, const Numbers& received) {
    Tensor arriving = rows_like(leaving, std::reduce(received.begin(), received.end()));
    if (!leaving.is_meta()) channel_.trade(arriving, received, leaving, sent)();
    return arriving;
  };
  const auto bring = [&](const Tensor& all) {
    return picked(trade(picked(all, wave.outgoing), wave.sent, wave.received), wave.sorted);
  };
  const auto take_back = [&](const Tensor& results, const Tensor& all) {
    const Tensor as_they_came = rows_like(results, rows);
    place_rows(results, as_they_came, wave.sorted);
    place_rows(trade(as_they_came, wave.received, wave.sent), all, wave.outgoing);
  };

  Parcel parcel{wave.ends, bring(own.rows)};
  if (own.goes_back()) {
    parcel.gradient = bring(own.gradient);
    parcel.sways = rows_like(own.sways, rows);
  }
  if (rows > 0) service.work(parcel);
  if (!own.goes_back()) return take_back(parcel.rows, own.rows);
  take_back(parcel.gradient, own.gradient);
  take_back(parcel.sways, own.sways);
}

Overhead Courier::overhead(bool training) const {
  const Numbers quotas(seat_.ranks, quota_);
  const Tensor rows = at::empty({seat_.ranks * quota_}, options_.dtype(at::kLong));
  Overhead overhead;
  for (const auto& entry : services_) {
    const Service& service = entry.second;
    const Wave wave{rows, quotas, quotas, rows, rows.new_empty({service.experts / seat_.ranks})};
    const Tensor inputs = at::empty({rows.size(0), service.width}, options_);
    const Parcel own{
        {}, inputs, training ? inputs : Tensor(), inputs.new_empty({rows.size(0), 1}, at::kFloat)};
    overhead.buffers =
        std::max(overhead.buffers, most_alive(record_scratch([&] { run(wave, service, own); })));
    const int64_t trips = training ? 5 : 2;  // Inputs and outputs; inputs and both gradients.
    overhead.sent_each_token += trips * service.chosen * service.width * inputs.element_size() *
                                (seat_.ranks - 1) / seat_.ranks;
  }
  return overhead;
}

}  // namespace ftune
