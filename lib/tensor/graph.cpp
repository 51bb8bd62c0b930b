#include "tensor/graph.hpp"

#include <map>

#if FTUNE_WITH_CUDA
#include <ATen/cuda/CUDAGraph.h>
#include <c10/cuda/CUDAGuard.h>
#endif

#include "support/error.hpp"
#include "tensor/device.hpp"

namespace ftune {

#if FTUNE_WITH_CUDA
struct Graph::Captured {
  at::cuda::CUDAGraph graph;
};

Graph::Graph(at::Device gpu, const std::function<void()>& work)
    : captured_(std::make_shared<Captured>()) {
  const c10::cuda::CUDAGuard on_it(gpu);
  const c10::cuda::CUDAStreamGuard on_side(side_stream());  // The default one can't be captured.
  thread_local std::map<at::DeviceIndex, std::weak_ptr<Captured>> latest_by_gpu;
  const std::shared_ptr<Captured> latest = latest_by_gpu[gpu.index()].lock();

  at::cuda::CUDAGraph& graph = captured_->graph;
  // Other threads, such as one that saves a checkpoint, stay free to use the device.
  graph.capture_begin(latest ? latest->graph.pool() : c10::MempoolId_t(),
                      cudaStreamCaptureModeThreadLocal);
  try {
    work();
  } catch (...) {
    graph.capture_end();  // Or this thread couldn't even save.
    throw;
  }
  graph.capture_end();
  latest_by_gpu[gpu.index()] = captured_;
}

void Graph::run() const { captured_->graph.replay(); }
#else
Graph::Graph(at::Device /*gpu*/, const std::function<void()>& /*work*/) {
  throw Error("this ftune was built without CUDA, so it has no graphs");
}
void Graph::run() const {}
#endif

}  // namespace ftune
