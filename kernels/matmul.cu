// Matrix products, on cuBLAS. Sums are fp32 throughout: no TF32, and no 16-bit partial sums when
// cuBLAS splits the inner dimension. On one stream its results repeat bit for bit.
#include <map>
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

// Handles last as long as the process: destroying one at exit races with CUDA's own teardown.
cublasHandle_t handle_for(Stream stream) {
  thread_local std::map<std::pair<int, Stream>, cublasHandle_t> handles;
  int device = 0;
  cudaGetDevice(&device);
  cublasHandle_t& handle = handles[{device, stream}];
  if (handle == nullptr) {
    check(cublasCreate(&handle));
    check(cublasSetStream(handle, stream));
    check(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
  }
  return handle;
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
