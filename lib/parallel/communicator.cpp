#include "parallel/communicator.hpp"

#include <cstdlib>
#include <utility>

#include <ATen/record_function.h>
#include <fmt/format.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "parallel/failure.hpp"
#include "parallel/pytorch_releases.hpp"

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

BackendPointer over_gloo(const StorePointer& store, const Communicator::Settings& settings) {
  using Gloo = c10d::ProcessGroupGloo;
  const auto options = Gloo::Options::create(settings.timeout);
  const char* interface = std::getenv("GLOO_SOCKET_IFNAME");
  options->devices.push_back(interface != nullptr && !settings.rank_info.one_host()
                                 ? Gloo::createDeviceForInterface(interface)
                                 : Gloo::createDeviceForHostname(settings.address));
  return c10::make_intrusive<Gloo>(store, settings.rank_info.rank, settings.rank_info.ranks,
                                   options);
}

#if FTUNE_WITH_CUDA
BackendPointer over_nccl(const StorePointer& store, const Communicator::Settings& settings) {
  if (settings.rank_info.one_host()) setenv("NCCL_SOCKET_IFNAME", "lo", /*replace=*/0);
  const auto options = Nccl::Options::create();
  options->timeout = settings.timeout;
  auto nccl =
      c10::make_intrusive<Nccl>(store, settings.rank_info.rank, settings.rank_info.ranks, options);
  connect_now(*nccl, settings.device);
  return nccl;
}
#endif

}  // namespace

struct Rendezvous::Store {
  StorePointer all;
};

Rendezvous::Rendezvous(const Launch& launch, Descriptor listener) {
  c10d::TCPStoreOptions options{
      .port = launch.port, .waitWorkers = false, .timeout = kPatienceAtStart};
  options.isServer = listener.number() >= 0;
  if (options.isServer) options.masterListenFd = listener.release();
  const auto store =
      in_contact([&] { return c10::make_intrusive<c10d::TCPStore>(launch.address, options); });
  store_ = std::make_shared<Store>(
      c10::make_intrusive<c10d::PrefixStore>("ftune/" + launch.attempt, store));
}

void Rendezvous::set(const std::string& key, const std::string& value) const {
  in_contact([&] { store_->all->set(key, value); });
}

std::string Rendezvous::get(const std::string& key) const {
  return in_contact([&] { return store_->all->get_to_str(key); });
}

struct Communicator::Backend {
  BackendPointer group;
};

Communicator::Communicator(const Rendezvous& rendezvous, const Settings& settings) {
  const auto store = c10::make_intrusive<c10d::PrefixStore>(settings.name, rendezvous.store_->all);
  backend_ = std::make_shared<Backend>(in_contact([&] {
#if FTUNE_WITH_CUDA
    if (settings.device.is_cuda()) return over_nccl(store, settings);
#endif
    return over_gloo(store, settings);
  }));
}

Pending Communicator::all_reduce(std::vector<Tensor> tensors) const {
  return started("ftune::all_reduce",
                 [&] { return backend_->group->allreduce_coalesced(tensors); });
}

Pending Communicator::all_gather(Tensor all, Tensor own) const {
  return started("ftune::all_gather", [&] { return backend_->group->_allgather_base(all, own); });
}

Pending Communicator::reduce_scatter(Tensor own, Tensor all) const {
  return started("ftune::reduce_scatter",
                 [&] { return backend_->group->_reduce_scatter_base(own, all); });
}

Pending Communicator::all_to_all(Tensor arriving, std::vector<std::int64_t> received,
                                 Tensor leaving, std::vector<std::int64_t> sent) const {
  return started("ftune::all_to_all",
                 [&] { return backend_->group->alltoall_base(arriving, leaving, received, sent); });
}

Pending Communicator::broadcast(const Tensor& tensor) const {
  std::vector tensors{tensor};
  return started("ftune::broadcast", [&] { return backend_->group->broadcast(tensors); });
}

Pending Communicator::send(const Tensor& tensor, std::int64_t to) const {
  std::vector tensors{tensor};
  return started("ftune::send",
                 [&] { return backend_->group->send(tensors, static_cast<int>(to), /*tag=*/0); });
}

Pending Communicator::receive(const Tensor& tensor, std::int64_t from) const {
  std::vector tensors{tensor};
  return started("ftune::receive",
                 [&] { return backend_->group->recv(tensors, static_cast<int>(from), /*tag=*/0); });
}

void Communicator::close() const {
  if (backend_) backend_->group->shutdown();
}

void Communicator::abort() const {
  if (backend_) backend_->group->abort();
}

}  // namespace ftune
