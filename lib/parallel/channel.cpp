#include "parallel/channel.hpp"

#include <cstdlib>
#include <utility>

#include <ATen/record_function.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#if FTUNE_WITH_CUDA
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif

#include <fmt/format.h>

#include "parallel/failure.hpp"

namespace ftune {
namespace {

using StorePointer = c10::intrusive_ptr<c10d::Store>;
using BackendPointer = c10::intrusive_ptr<c10d::Backend>;

template <typename Call>
auto in_contact(Call call) {
  try {
    return call();
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const std::exception& failure) {
    throw LostContact(fmt::format(
        "lost contact with the other ranks, or waited longer than dist_env.timeout_minutes: {}",
        explain(failure)));
  }
}

// `name` is for LibTorch's profiler.
template <typename Start>
Pending started(const char* name, Start start) {
  RECORD_USER_SCOPE(name);
  return [work = in_contact(start)] { in_contact([&] { return work->wait(); }); };
}

BackendPointer over_gloo(const StorePointer& store, const Channel::Settings& settings) {
  using Gloo = c10d::ProcessGroupGloo;
  const auto options = Gloo::Options::create(settings.timeout);
  const char* interface = std::getenv("GLOO_SOCKET_IFNAME");
  options->devices.push_back(interface != nullptr && !settings.seat.one_host()
                                 ? Gloo::createDeviceForInterface(interface)
                                 : Gloo::createDeviceForHostname(settings.address));
  return c10::make_intrusive<Gloo>(store, settings.seat.rank, settings.seat.ranks, options);
}

#if FTUNE_WITH_CUDA
BackendPointer over_nccl(const StorePointer& store, const Channel::Settings& settings) {
  using Nccl = c10d::ProcessGroupNCCL;
  if (settings.seat.one_host()) setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/0);
  const auto options = Nccl::Options::create();
  options->timeout = settings.timeout;
  auto nccl = c10::make_intrusive<Nccl>(store, settings.seat.rank, settings.seat.ranks, options);
  nccl->eagerConnectSingleDevice(settings.device);
  return nccl;
}
#endif

}  // namespace

struct Meeting::Store {
  StorePointer all;
};

Meeting::Meeting(const Launch& launch, Descriptor listener) {
  c10d::TCPStoreOptions options{
      .port = launch.port, .waitWorkers = false, .timeout = kPatienceAtStart};
  options.isServer = listener.number() >= 0;
  if (options.isServer) options.masterListenFd = listener.release();
  const auto store =
      in_contact([&] { return c10::make_intrusive<c10d::TCPStore>(launch.address, options); });
  store_ = std::make_shared<Store>(
      c10::make_intrusive<c10d::PrefixStore>("ftune/" + launch.attempt, store));
}

void Meeting::set(const std::string& key, const std::string& value) const {
  in_contact([&] { store_->all->set(key, value); });
}

std::string Meeting::get(const std::string& key) const {
  return in_contact([&] { return store_->all->get_to_str(key); });
}

struct Channel::Backend {
  BackendPointer group;
};

Channel::Channel(const Meeting& meeting, const Settings& settings) {
  const auto store = c10::make_intrusive<c10d::PrefixStore>(settings.name, meeting.store_->all);
  backend_ = std::make_shared<Backend>(in_contact([&] {
#if FTUNE_WITH_CUDA
    if (settings.device.is_cuda()) return over_nccl(store, settings);
#endif
    return over_gloo(store, settings);
  }));
}

Pending Channel::sum(std::vector<Tensor> tensors) const {
  return started("ftune::sum", [&] { return backend_->group->allreduce_coalesced(tensors); });
}

Pending Channel::gather(Tensor all, Tensor own) const {
  return started("ftune::gather", [&] { return backend_->group->_allgather_base(all, own); });
}

Pending Channel::sum_and_scatter(Tensor own, Tensor all) const {
  return started("ftune::sum_and_scatter",
                 [&] { return backend_->group->_reduce_scatter_base(own, all); });
}

Pending Channel::trade(Tensor arriving, std::vector<std::int64_t> received, Tensor leaving,
                       std::vector<std::int64_t> sent) const {
  return started("ftune::trade",
                 [&] { return backend_->group->alltoall_base(arriving, leaving, received, sent); });
}

Pending Channel::broadcast(const Tensor& tensor) const {
  std::vector tensors{tensor};
  return started("ftune::broadcast", [&] { return backend_->group->broadcast(tensors); });
}

Pending Channel::send(const Tensor& tensor, std::int64_t to) const {
  std::vector tensors{tensor};
  return started("ftune::send",
                 [&] { return backend_->group->send(tensors, static_cast<int>(to), /*tag=*/0); });
}

Pending Channel::receive(const Tensor& tensor, std::int64_t from) const {
  std::vector tensors{tensor};
  return started("ftune::receive",
                 [&] { return backend_->group->recv(tensors, static_cast<int>(from), /*tag=*/0); });
}

void Channel::close() const {
  if (backend_) backend_->group->shutdown();
}

void Channel::abort() const {
  if (backend_) backend_->group->abort();
}

}  // namespace ftune
