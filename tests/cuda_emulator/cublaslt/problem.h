#pragma once

// A matmul as the real library's descriptors describe it, and the rules that it must keep:
//   D = cast(sD * epilogue(alpha * sA * sB * op(A) op(B) + beta * sC * C + bias))

#include <cublasLt.h>

#include <cstdint>
#include <string>

namespace fp8serve::emulator {

// Column-major, as stored.
struct MatrixLayout {
  cudaDataType type;
  int64_t rows;
  int64_t columns;
  int64_t ld;

  bool operator==(const MatrixLayout&) const = default;
};

struct GemmOperand {
  MatrixLayout layout;
  bool transposed;
  const void* scale;
  cublasLtMatmulMatrixScale_t scale_mode;
};

struct GemmProblem {
  GemmOperand a, b, c, d;
  int64_t m, n, k;
  uint32_t epilogue;
  const void* bias;  // null unless the epilogue has one
  cudaDataType bias_type;
  float* amax;
  bool fast_accumulation;
  bool scalars_on_device;

  bool fp8() const;
  bool has_bias() const { return (epilogue & CUBLASLT_EPILOGUE_BIAS) != 0; }
};

struct Refusal {
  cublasStatus_t status = CUBLAS_STATUS_SUCCESS;
  std::string reason;
  // The heuristic has two ways to offer nothing. With this it succeeds, with no results.
  bool empty_success = false;

  explicit operator bool() const { return status != CUBLAS_STATUS_SUCCESS; }
};

struct GemmDescriptors {
  cublasLtMatmulDesc_t operation;
  cublasLtMatrixLayout_t a, b, c, d;
};

// Fills `problem`, and refuses what the library would on sm_`architecture`.
Refusal ReadProblem(const GemmDescriptors& descriptors, int architecture, GemmProblem& problem);

}  // namespace fp8serve::emulator
