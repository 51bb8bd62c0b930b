// Matrix products, on cuBLAS. Sums are fp32 throughout: no TF32, and no 16-bit partial sums when
// cuBLAS splits the inner dimension. Its results repeat bit for bit, in a graph as outside one.
#include <map>
#include <optional>
#include <utility>

#include <cublas_v2.h>

#include "kernels/device.cuh"
#include "kernels/matmul.hpp"

namespace ftune::kernels {
namespace {

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    throw std::runtime_error(std::string("matmul: ") + cublasGetStatusString(status));
  }
}

// One for each thread and card, so a thread's products must not run on two streams at once. It is
// never destroyed: at exit that races with CUDA's own teardown.
class Handle {
 public:
  Handle() {
    check(cublasCreate(&handle_));
    check(cublasSetMathMode(handle_, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
    cudaMalloc(&workspace_, bytes_);
    check_launch("matmul");
  }

  // Left to itself, cuBLAS would have each graph allocate a workspace. A new stream resets it.
  cublasHandle_t on(Stream stream) {
    if (std::exchange(stream_, stream) != stream) {
      check(cublasSetStream(handle_, stream));
      check(cublasSetWorkspace(handle_, workspace_, bytes_));
    }
    return handle_;
  }

 private:
  cublasHandle_t handle_ = nullptr;
  std::optional<Stream> stream_;
  void* workspace_ = nullptr;
  // As cuBLAS's manual advises.
  std::size_t bytes_ = (card_attribute(cudaDevAttrComputeCapabilityMajor) >= 9 ? 32 : 4) << 20;
};

cublasHandle_t handle_for(Stream stream) {
  thread_local std::map<int, Handle> handles;
  int device = 0;
  cudaGetDevice(&device);
  return handles[device].on(stream);
}

cudaDataType type_of(const Matrix& matrix) {
  if (matrix.type == Type::fp16) return CUDA_R_16F;
  return matrix.type == Type::bf16 ? CUDA_R_16BF : CUDA_R_32F;
}

cublasOperation_t operation(const Factor& factor) {
  return factor.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

}  // namespace

// cuBLAS is column-major, so it is asked for outputᵀ = rightᵀ · leftᵀ.
void matmul(const Matmul& job, Stream stream) {
  const Matrix& left = job.left.stored;
  const Matrix& right = job.right.stored;
  const Matrix& output = job.output;
  const int64_t inner = job.left.transposed ? left.rows : left.columns;
  check(cublasGemmEx_64(handle_for(stream), operation(job.right), operation(job.left),
                        output.columns, output.rows, inner, &job.scale,  //
                        right.data, type_of(right), right.stride,        //
                        left.data, type_of(left), left.stride, &job.keep, output.data,
                        type_of(output), output.stride,  //
                        CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
}

}  // namespace ftune::kernels
