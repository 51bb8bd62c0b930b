#include <fstream>
#include <future>
#include <set>

#include <ATen/ops/arange.h>
#include <catch2/catch_template_test_macros.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <malloc.h>
#include <unistd.h>

#include "checkpoint/manifest.hpp"
#include "checkpoint/record.hpp"
#include "checkpoint/save_buffer.hpp"
#include "checkpoint/store.hpp"
#include "checkpoint/writer.hpp"
#include "tensor/transfer.hpp"
#include "tests/devices.hpp"
#include "tests/scratch.hpp"

namespace ftune {
namespace {

void save(const CheckpointStore& store, std::int64_t step, bool only_as_best = false) {
  CheckpointWriter writer(1024, at::kCPU);
  writer.save(store.path_of(step), {{std::string(kRecordFile),
                                     record_text({.step = step, .only_as_best = only_as_best})}});
  writer.wait();
}

std::vector<std::int64_t> steps_in(const CheckpointStore& store) {
  std::vector<std::int64_t> steps;
  for (const auto& [step, path] : store.list()) steps.push_back(step);
  return steps;
}

}  // namespace

TEMPLATE_TEST_CASE("state far larger than the buffer is saved as it was when the save began", "",
                   Cpu, Gpu) {
  const Scratch scratch;
  const Tensor state = at::arange(100'000, TestType::open(Precision::fp32)).view({1000, 100});
  const Tensor before = state.clone();
  CheckpointWriter writer(4099, state.device());
  writer.save(scratch.path() / "saved",
              {{"empty", ""},
               {"state", "", {{"all", state}, {"part", state.slice(1, 3, 9)}}},
               {"text", "abc"}});
  state.zero_();
  writer.wait();

  CHECK(find_damage(scratch.path() / "saved") == std::nullopt);
  CHECK(read_file(scratch.path() / "saved/text") == "abc");
  const void* memory = state.data_ptr();
  restore_state(scratch.path() / "saved/state", std::vector<NamedTensor>{{"all", state}});
  CHECK(state.equal(before));
  CHECK(state.data_ptr() == memory);
}

TEMPLATE_TEST_CASE("a buffer grows to its size and no further, and gets its blocks back", "", Cpu,
                   Gpu) {
  constexpr std::int64_t kBytes = (150 << 20) + 1;
  SaveBuffer buffer(kBytes, TestType::open(Precision::fp32).device());
  buffer.grow();
  const auto borrow_all = [&] {
    std::vector<Tensor> views;
    std::set<const void*> places;
    std::int64_t bytes = 0;
    while (bytes < kBytes) {
      const Tensor block = buffer.borrow();
      bytes += block.numel();
      CHECK(places.insert(block.const_data_ptr()).second);
      views.push_back(block.slice(0, 0, 1));
    }
    CHECK(bytes == kBytes);
    return places;
  };
  const std::set<const void*> first = borrow_all();
  CHECK(borrow_all() == first);
}

TEMPLATE_TEST_CASE("an export that fits the buffer is copied at once, and written after its save",
                   "", Cpu, Gpu) {
  const Scratch scratch;
  const Tensor state = at::arange(20'000'000, TestType::open(Precision::fp32));
  const Tensor before = state.clone();
  CheckpointWriter writer(96 << 20, state.device());
  writer.grow_buffer();
  std::promise<void> changed;
  writer.save(scratch.path() / "saved", {{"text", "abc"}},
              [seen = changed.get_future().share()] { seen.wait(); });
  bool followed = false;
  writer.add_export(scratch.path() / "best", {{"state", "", {{"all", state}}}},
                    [&] { followed = exists(scratch.path() / "best/state"); });
  state.zero_();
  CHECK_FALSE(exists(scratch.path() / "best"));
  changed.set_value();
  writer.wait();

  CHECK(followed);
  CHECK_FALSE(exists(scratch.path() / "best" / kManifestFile));
  restore_state(scratch.path() / "best/state", std::vector<NamedTensor>{{"all", state}});
  CHECK(state.equal(before));
}

TEST_CASE("an export fails with its save, and the error is that of the file that failed") {
  const Scratch scratch;
  const Tensor state = at::arange(10'000, at::kFloat);
  const OutputFile good{"good", "", {{"all", state}}};
  CheckpointWriter writer(1024, at::kCPU);
  bool followed = false;
  writer.save(scratch.path() / "saved", {good, {"no/such/folder", "abc"}});
  writer.add_export(scratch.path() / "best", {good}, [&] { followed = true; });
  CHECK_THROWS_WITH(writer.wait(), Catch::Matchers::ContainsSubstring("folder: can't write it"));
  CHECK_FALSE(followed);
  CHECK(is_empty(scratch.path()));
}

TEST_CASE("an export that fails by itself says how to go on") {
  const Scratch scratch;
  CheckpointWriter writer(1024, at::kCPU);
  writer.add_export(scratch.path() / "best", {{"no/such/folder", "abc"}}, [] {});
  CHECK_THROWS_WITH(writer.wait(), Catch::Matchers::EndsWith("make room, and resume"));
}

TEST_CASE("the save buffer takes its memory of the host at once") {
  const auto resident_bytes = [] {
    std::int64_t mapped = 0;
    std::int64_t resident = 0;
    std::ifstream("/proc/self/statm") >> mapped >> resident;
    return resident * sysconf(_SC_PAGESIZE);
  };
  malloc_trim(0);  // Or it could take memory that earlier tests touched.
  const std::int64_t before = resident_bytes();
  const SaveBuffer buffer(64 << 20, at::kCPU);
  CHECK(resident_bytes() - before > (48 << 20));
}

TEMPLATE_TEST_CASE("a device computes on a tensor that lies on the host", "", Cpu, Gpu) {
  const at::TensorOptions options = TestType::open(Precision::fp32);
  const Tensor expected = at::arange(5'000'001, options);
  for (int turn = 0; turn < 3; ++turn) {  // The same addresses come again.
    const Tensor table = empty_on_host(expected.sizes(), options);
    table.copy_(expected.cpu());
    CHECK(table.add_(1).cpu().equal((expected + 1).cpu()));
  }
}

TEST_CASE("a save that fails on either side leaves nothing behind") {
  const Scratch scratch;
  const Tensor state = at::arange(10'000, at::kFloat);
  CheckpointWriter writer(1024, at::kCPU);
  bool pruned = false;
  writer.save(scratch.path() / "saved", {{"no/such/folder", "", {{"all", state}}}},
              [&] { pruned = true; });
  CHECK_THROWS_AS(writer.wait(), Error);

  const auto fail = []() -> Tensor { throw Error("lost"); };
  CHECK_THROWS_AS(
      writer.save(scratch.path() / "saved", {{"state", "", {{"a", state}, {"b", state, fail}}}}),
      Error);
  CHECK_THROWS_AS(writer.wait(), Error);
  CHECK_FALSE(pruned);
  CHECK(is_empty(scratch.path()));
}

TEST_CASE("any changed or missing byte of a checkpoint is noticed") {
  const Scratch scratch;
  const CheckpointStore store(scratch.path());
  save(store, 1);
  for (const std::string_view name : {kRecordFile, kManifestFile}) {
    const Path file = store.path_of(1) / name;
    const std::string whole = read_file(file);
    const auto noticed = [&](const std::string& bytes) {
      std::ofstream(file, std::ios::binary) << bytes;
      return find_damage(store.path_of(1)).has_value();
    };
    for (std::size_t i = 0; i < whole.size(); ++i) {
      REQUIRE(noticed(std::string(whole).replace(i, 1, 1, static_cast<char>(whole[i] ^ 1))));
      REQUIRE(noticed(std::string(whole).erase(i, 1)));
    }
    CHECK(noticed(whole + ' '));
    remove(file);
    CHECK(find_damage(store.path_of(1)) == std::string(name) + " is missing");
    CHECK_FALSE(noticed(whole));
  }
}

TEST_CASE("pruning goes by number, and spares the newest and the best") {
  const Scratch scratch;
  const CheckpointStore store(scratch.path());
  save(store, 7);
  save(store, 8);
  for (const std::int64_t step : {9, 999'999, 1'000'000}) save(store, step);
  scratch.write("step_5_of_mine/notes", "");
  store.prune({.keep_last = 2, .best_step = 7});
  CHECK(steps_in(store) == std::vector<std::int64_t>{7, 999'999, 1'000'000});
  CHECK(exists(scratch.path() / "step_5_of_mine"));
}

TEST_CASE(
    "a checkpoint that was saved as the best pushes out no other, and goes when it is beaten") {
  const Scratch scratch;
  const CheckpointStore store(scratch.path());
  for (const std::int64_t step : {2, 3, 4, 5, 7}) save(store, step, /*only_as_best=*/step % 2 == 1);
  store.prune({.keep_last = 2, .best_step = 5});
  CHECK(steps_in(store) == std::vector<std::int64_t>{2, 4, 5, 7});
}

TEST_CASE("pruning spares the newest checkpoint whose weights have proved sound") {
  const Scratch scratch;
  const CheckpointStore store(scratch.path());
  for (const std::int64_t step : {2, 4, 6, 8}) save(store, step);
  store.prune({.keep_last = 1, .sound_step = 5});
  CHECK(steps_in(store) == std::vector<std::int64_t>{4, 8});
}

}  // namespace ftune
