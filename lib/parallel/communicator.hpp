// Collectives over NCCL or Gloo: LibTorch's c10d, behind a header that is quick to compile.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "support/descriptor.hpp"
#include "support/launcher.hpp"
#include "tensor/tensor.hpp"

namespace ftune {

// How long ranks wait for each other to start.
inline constexpr std::chrono::seconds kPatienceAtStart = std::chrono::minutes(30);

// The rendezvous store, where ranks leave the few values by which they find each other.
class Rendezvous {
 public:
  // With an open `listener`, this process serves it.
  Rendezvous(const Launch& launch, Descriptor listener);

  void set(const std::string& key, const std::string& value) const;
  // Waits for it.
  std::string get(const std::string& key) const;

 private:
  friend class Communicator;
  struct Store;
  std::shared_ptr<Store> store_;
};

// Call it to wait for a collective. On a GPU it is later work that waits, and not the host.
using Pending = std::function<void()>;

// Collectives among a process group's ranks, which must start them in the same order. Tensors are
// contiguous, and are to be left alone until the wait. Failures are thrown as LostContact.
class Communicator {
 public:
  struct Settings {
    std::string name;  // Unique in the rendezvous.
    RankInfo rank_info;
    at::Device device = at::kCPU;  // Gloo serves the CPU, and NCCL a GPU.
    std::string address;           // For Gloo: this rank's own.
    std::chrono::milliseconds timeout;
  };

  Communicator() = default;
  Communicator(const Rendezvous& rendezvous, const Settings& settings);

  // In place. The tensors have one type.
  Pending all_reduce(std::vector<Tensor> tensors) const;
  // Vectors, with `all` as long as every rank's `own` together.
  Pending all_gather(Tensor all, Tensor own) const;
  Pending reduce_scatter(Tensor own, Tensor all) const;
  // The counts are of rows, for each rank in turn.
  Pending all_to_all(Tensor arriving, std::vector<std::int64_t> received, Tensor leaving,
                     std::vector<std::int64_t> sent) const;

  Pending broadcast(const Tensor& tensor) const;  // From rank 0.
  Pending send(const Tensor& tensor, std::int64_t to) const;
  Pending receive(const Tensor& tensor, std::int64_t from) const;

  // When all is done; or at once, with work under way.
  void close() const;
  void abort() const;

 private:
  struct Backend;
  std::shared_ptr<Backend> backend_;
};

}  // namespace ftune
