#pragma once

#include <cublasLt.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "tests/cuda_emulator/tests/emulator_fixture.h"

namespace fp8serve::emulator::test {

struct TestMatrix {
  cudaDataType type;
  int64_t rows;
  int64_t columns;
  int64_t ld;
  void* data = nullptr;
  const void* scale = nullptr;
  cublasLtMatmulMatrixScale_t mode = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
};

// The arguments of a heuristic query and a matmul.
struct TestGemm {
  TestMatrix a, b, c, d;
  cublasOperation_t transpose_a = CUBLAS_OP_T;
  cublasOperation_t transpose_b = CUBLAS_OP_N;
  cublasComputeType_t compute_type = CUBLAS_COMPUTE_32F;
  cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  const void* bias = nullptr;
  int32_t bias_type = -1;
  float* amax = nullptr;
  int8_t fast_accumulation = 0;
  float alpha = 1;
  float beta = 0;
  uint32_t declared_alignment = 16;
  uint32_t reduction_schemes = CUBLASLT_REDUCTION_SCHEME_MASK;
  void* workspace = nullptr;
  uint64_t workspace_bytes = 0;
  std::optional<cublasLtMatmulAlgo_t> algorithm;
  cudaStream_t stream = nullptr;

  // TN, from E4M3 to FP32, without memory.
  TestGemm(int64_t m, int64_t n, int64_t k)
      : a{CUDA_R_8F_E4M3, k, m, k}, b{CUDA_R_8F_E4M3, k, n, k}, c{CUDA_R_32F, m, n, m}, d(c) {}
};

class MatmulFixture : public EmulatorTest {
 protected:
  MatmulFixture() { EXPECT_EQ(cublasLtCreate(&handle_), CUBLAS_STATUS_SUCCESS); }
  ~MatmulFixture() override { cublasLtDestroy(handle_); }

  // Fills offered_.
  cublasStatus_t Query(const TestGemm& gemm) {
    Descriptors with(gemm);
    cublasLtMatmulPreferenceOpaque_t preference;
    cublasLtMatmulPreferenceInit(&preference);
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      EXPECT_EQ(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)),
                CUBLAS_STATUS_SUCCESS);
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, gemm.workspace_bytes);
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, gemm.reduction_schemes);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, gemm.declared_alignment);
    offered_.resize(8);
    int count = 0;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle_, &with.operation, &with.layouts[0], &with.layouts[1], &with.layouts[2],
        &with.layouts[3], &preference, 8, offered_.data(), &count);
    offered_.resize(count);
    return status;
  }

  cublasStatus_t Multiply(const TestGemm& gemm) {
    Descriptors with(gemm);
    return cublasLtMatmul(handle_, &with.operation, &gemm.alpha, gemm.a.data, &with.layouts[0],
                          gemm.b.data, &with.layouts[1], &gemm.beta, gemm.c.data, &with.layouts[2],
                          gemm.d.data, &with.layouts[3],
                          gemm.algorithm ? &*gemm.algorithm : nullptr, gemm.workspace,
                          gemm.workspace_bytes, gemm.stream);
  }

  std::vector<cublasLtMatmulHeuristicResult_t> offered_;

 private:
  struct Descriptors {
    explicit Descriptors(const TestGemm& gemm) {
      cublasLtMatmulDescInit(&operation, gemm.compute_type, CUDA_R_32F);
      const TestMatrix* matrices[] = {&gemm.a, &gemm.b, &gemm.c, &gemm.d};
      for (int i = 0; i < 4; ++i) {
        const TestMatrix& matrix = *matrices[i];
        EXPECT_EQ(cublasLtMatrixLayoutInit(&layouts[i], matrix.type, matrix.rows, matrix.columns,
                                           matrix.ld),
                  CUBLAS_STATUS_SUCCESS);
        Set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER + i, matrix.scale);
        Set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE + i, matrix.mode);
      }
      Set(CUBLASLT_MATMUL_DESC_TRANSA, gemm.transpose_a);
      Set(CUBLASLT_MATMUL_DESC_TRANSB, gemm.transpose_b);
      Set(CUBLASLT_MATMUL_DESC_EPILOGUE, gemm.epilogue);
      Set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, gemm.bias);
      Set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, gemm.bias_type);
      Set(CUBLASLT_MATMUL_DESC_AMAX_D_POINTER, gemm.amax);
      Set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, gemm.fast_accumulation);
    }

    template <class T>
    void Set(int attribute, T value) {
      const auto which = static_cast<cublasLtMatmulDescAttributes_t>(attribute);
      EXPECT_EQ(cublasLtMatmulDescSetAttribute(&operation, which, &value, sizeof(T)),
                CUBLAS_STATUS_SUCCESS);
    }

    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatrixLayoutOpaque_t layouts[4];
  };

  cublasLtHandle_t handle_ = nullptr;
};

}  // namespace fp8serve::emulator::test
