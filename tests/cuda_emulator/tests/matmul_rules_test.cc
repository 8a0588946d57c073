#include "tests/cuda_emulator/tests/matmul_fixture.h"

namespace fp8serve::emulator::test {
namespace {

constexpr auto kOuterVector = CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F;
constexpr auto kVector128 = CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F;
constexpr auto kBlock128 = CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
constexpr auto kMxfp8 = CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0;

class MatmulRulesTest : public MatmulFixture {
 protected:
  // Valid on sm_89 and later.
  TestGemm Valid(int64_t m = 16, int64_t n = 8, int64_t k = 32) {
    TestGemm gemm(m, n, k);
    for (TestMatrix* matrix : {&gemm.a, &gemm.b, &gemm.c, &gemm.d}) matrix->data = Allocate(1024);
    return gemm;
  }

  // Both by the heuristic, in either of its ways, and by the matmul.
  void ExpectRefused(const TestGemm& gemm, const char* words) {
    SCOPED_TRACE(words);
    Query(gemm);
    EXPECT_TRUE(offered_.empty());
    EXPECT_THAT(TheControl().last_message(), HasSubstr(words));
    EXPECT_NE(Multiply(gemm), CUBLAS_STATUS_SUCCESS);
  }

  bool IsOffered(const TestGemm& gemm) {
    return Query(gemm) == CUBLAS_STATUS_SUCCESS && !offered_.empty();
  }

  std::vector<int> ArchitecturesThatOffer(const TestGemm& gemm) {
    std::vector<int> offering;
    for (const int number : {80, 89, 90, 100, 120}) {
      TheMachine().architecture.number = number;
      if (IsOffered(gemm)) offering.push_back(number);
    }
    return offering;
  }

  float* scale_ = Allocate(1024);
};

TEST_F(MatmulRulesTest, EachArchitectureOffersWhatItHas) {
  TestGemm gemm = Valid();
  EXPECT_THAT(ArchitecturesThatOffer(gemm), ElementsAre(89, 90, 100, 120));
  for (const auto mode : {kOuterVector, kVector128}) {
    gemm.a.mode = gemm.b.mode = mode;
    EXPECT_THAT(ArchitecturesThatOffer(gemm), ElementsAre(90));
  }
  gemm.a.mode = gemm.b.mode = kMxfp8;
  EXPECT_THAT(ArchitecturesThatOffer(gemm), ElementsAre(100, 120));
  gemm = Valid(32, 8, 32);
  gemm.transpose_a = CUBLAS_OP_N;
  EXPECT_THAT(ArchitecturesThatOffer(gemm), ElementsAre(100));
  gemm.a.type = gemm.b.type = CUDA_R_16BF;
  EXPECT_THAT(ArchitecturesThatOffer(gemm), ElementsAre(80, 89, 90, 100, 120));
}

TEST_F(MatmulRulesTest, RefusesWhatTheLibraryRefuses) {
  struct Case {
    const char* words;
    void (*spoil)(TestGemm& gemm, float* memory);
  };
  const Case cases[] = {
      {"must be 32F", [](TestGemm& g, float*) { g.compute_type = CUBLAS_COMPUTE_32F_FAST_TF32; }},
      {"do not agree", [](TestGemm& g, float*) { g.b.rows = 16; }},
      {"less than its", [](TestGemm& g, float*) { g.a.ld = 16; }},
      {"less than its", [](TestGemm& g, float*) { g.c.ld = 0; }},
      {"multiples of 16 bytes", [](TestGemm& g, float*) { g.b.ld = 40; }},
      {"multiples of 16 bytes", [](TestGemm& g, float*) { g.d.ld = 18; }},
      {"multiples of 16 bytes", [](TestGemm& g, float*) { g.a.rows = g.b.rows = 24; }},
      {"multiples of 16 bytes", [](TestGemm& g, float*) { g.a.columns = g.c.rows = g.d.rows = 6; }},
      {"cannot multiply E5M2", [](TestGemm& g, float*) { g.a.type = g.b.type = CUDA_R_8F_E5M2; }},
      {"a wider type", [](TestGemm& g, float*) { g.b.type = CUDA_R_16BF; }},
      {"C must be", [](TestGemm& g, float*) { g.c.type = g.d.type = CUDA_R_8F_E4M3; }},
      {"the type of C", [](TestGemm& g, float*) { g.d.type = CUDA_R_8F_E4M3; }},
      {"the type of C", [](TestGemm& g, float*) { g.d.type = CUDA_R_16F; }},
      {"needs an E5M2 input",
       [](TestGemm& g, float*) { g.c.type = CUDA_R_16F, g.d.type = CUDA_R_8F_E5M2; }},
      {"the bias is",
       [](TestGemm& g, float*) { g.epilogue = CUBLASLT_EPILOGUE_BIAS, g.bias_type = CUDA_R_32F; }},
      {"without FP8",
       [](TestGemm& g, float*) {
         g.a.type = g.b.type = CUDA_R_16BF;
         g.c.type = g.d.type = CUDA_R_16F;
       }},
      {"not FP8 has a scale", [](TestGemm& g, float* memory) { g.d.scale = memory; }},
      {"not FP8 has a scale",
       [](TestGemm& g, float* memory) { g.a.type = g.b.type = CUDA_R_16BF, g.a.scale = memory; }},
      {"needs an FP8 D", [](TestGemm& g, float* memory) { g.amax = memory; }},
      {"do not go together", [](TestGemm& g, float*) { g.a.mode = kOuterVector; }},
      {"cannot both", [](TestGemm& g, float*) { g.a.mode = g.b.mode = kBlock128; }},
      {"cannot give an FP8 D",
       [](TestGemm& g, float*) {
         g.a.mode = g.b.mode = kOuterVector;
         g.c.type = CUDA_R_16BF, g.d.type = CUDA_R_8F_E4M3;
       }},
      {"exclude fast accumulation",
       [](TestGemm& g, float*) { g.a.mode = g.b.mode = kVector128, g.fast_accumulation = 1; }},
      {"exclude a fused activation",
       [](TestGemm& g, float*) {
         g.a.mode = g.b.mode = kVector128, g.epilogue = CUBLASLT_EPILOGUE_GELU;
       }},
      {"n = 4 of 8",
       [](TestGemm& g, float*) {
         g.a.mode = kBlock128, g.b.mode = kVector128;
         g.b.columns = g.c.columns = g.d.columns = 4;
       }},
  };
  for (const auto& [words, spoil] : cases) {
    TestGemm gemm = Valid();
    ASSERT_EQ(Multiply(gemm), CUBLAS_STATUS_SUCCESS);
    spoil(gemm, scale_);
    ExpectRefused(gemm, words);
  }
  EXPECT_TRUE(IsOffered(Valid(4, 1, 16)));
}

TEST_F(MatmulRulesTest, TheHeuristicHasTwoWaysToOfferNothing) {
  EXPECT_EQ(Query(Valid(16, 8, 24)), CUBLAS_STATUS_SUCCESS);
  EXPECT_TRUE(offered_.empty());
  TheMachine().architecture.number = 80;
  EXPECT_EQ(Query(Valid()), CUBLAS_STATUS_NOT_SUPPORTED);
}

TEST_F(MatmulRulesTest, PointersMustBeAsAlignedAsWasDeclared) {
  TestGemm gemm = Valid();
  const auto multiply_after_query = [&](uint32_t declared, int offset) {
    gemm.declared_alignment = declared;
    gemm.b.data = scale_ + offset;
    EXPECT_TRUE(IsOffered(gemm));
    gemm.algorithm = offered_.at(0).algo;
    return Multiply(gemm);
  };
  EXPECT_EQ(multiply_after_query(16, 4), CUBLAS_STATUS_SUCCESS);
  EXPECT_THAT(multiply_after_query(256, 4), FailsWith(CUBLAS_STATUS_NOT_SUPPORTED, "B is not"));
  EXPECT_THAT(multiply_after_query(16, 2), FailsWith(CUBLAS_STATUS_NOT_SUPPORTED, "B is not"));

  gemm.epilogue = CUBLASLT_EPILOGUE_BIAS;
  EXPECT_THAT(multiply_after_query(16, 0), FailsWith(CUBLAS_STATUS_INVALID_VALUE, "null"));
  gemm.bias = scale_ + 1;  // after the query
  EXPECT_THAT(Multiply(gemm), FailsWith(CUBLAS_STATUS_NOT_SUPPORTED, "the bias is not"));
}

TEST_F(MatmulRulesTest, AMisalignedScaleFailsTheDevice) {
  for (const auto matrix : {&TestGemm::a, &TestGemm::b, &TestGemm::c}) {
    TestGemm gemm = Valid();
    (gemm.*matrix).scale = scale_ + 4;
    EXPECT_EQ(Multiply(gemm), CUBLAS_STATUS_SUCCESS);
    (gemm.*matrix).scale = scale_ + 2;
    EXPECT_TRUE(IsOffered(gemm));
    EXPECT_THAT(Multiply(gemm), FailsWith(CUBLAS_STATUS_NOT_SUPPORTED, "not aligned to 16"));
    EXPECT_EQ(cudaDeviceSynchronize(), cudaErrorMisalignedAddress);
    TheControl().recover();
  }
}

TEST_F(MatmulRulesTest, Algorithm66MustRunAloneOnSm100) {
  for (const int number : {90, 100}) {
    TheMachine().architecture.number = number;
    TestGemm other = Valid();
    TestGemm flawed = Valid();
    flawed.workspace = Allocate(1 << 20);
    flawed.workspace_bytes = 4 << 20;
    ASSERT_TRUE(IsOffered(flawed));
    flawed.algorithm = offered_[0].algo;
    other.stream = NewStream();
    flawed.stream = NewStream();
    ASSERT_EQ(Multiply(other), CUBLAS_STATUS_SUCCESS);
    ASSERT_EQ(Multiply(flawed), CUBLAS_STATUS_SUCCESS);
    EXPECT_EQ(cudaDeviceSynchronize(), number == 90 ? cudaSuccess : cudaErrorLaunchFailure);
  }
  EXPECT_THAT(TheControl().last_message(), HasSubstr("tensor memory"));
}

TEST_F(MatmulRulesTest, CMayBeDOnlyWithTheSameLayout) {
  TestGemm gemm = Valid();
  gemm.c.data = gemm.d.data;
  EXPECT_EQ(Multiply(gemm), CUBLAS_STATUS_SUCCESS);
  gemm.c.ld = 32;
  EXPECT_THAT(Multiply(gemm), FailsWith(CUBLAS_STATUS_INVALID_VALUE, "layouts differ"));
}

TEST_F(MatmulRulesTest, AWorkspaceIsAlignedLargeEnoughAndOfOneStream) {
  TestGemm gemm = Valid();
  float* workspace = Allocate(1 << 20);
  gemm.workspace_bytes = 1 << 20;
  ASSERT_TRUE(IsOffered(gemm));
  gemm.algorithm = offered_.back().algo;
  EXPECT_NE(offered_.back().state, CUBLAS_STATUS_SUCCESS);
  EXPECT_THAT(Multiply(gemm), FailsWith(CUBLAS_STATUS_INVALID_VALUE, "not one of the heuristic's"));
  gemm.algorithm = offered_[0].algo;
  gemm.workspace = workspace + 32;
  EXPECT_THAT(Multiply(gemm), FailsWith(CUBLAS_STATUS_INVALID_VALUE, "256 bytes"));
  gemm.workspace = workspace;
  gemm.workspace_bytes = offered_[0].workspaceSize - 1;
  EXPECT_THAT(Multiply(gemm), FailsWith(CUBLAS_STATUS_INVALID_VALUE, "too small"));
  ++gemm.workspace_bytes;
  for (int i = 0; i < 2; ++i) {
    gemm.stream = NewStream();
    gemm.d.data = Allocate(1024);
    EXPECT_EQ(Multiply(gemm), CUBLAS_STATUS_SUCCESS);
  }
  EXPECT_THAT(cudaDeviceSynchronize(), FailsWith(cudaErrorLaunchFailure, "workspace"));
}

TEST_F(MatmulRulesTest, OperandsAreCheckedWhenTheProductRuns) {
  alignas(16) const float on_host = 1;
  TestGemm long_columns = Valid();
  long_columns.a.ld = 1024;
  TestGemm host_scale = Valid();
  host_scale.b.scale = &on_host;
  for (const TestGemm& gemm : {long_columns, host_scale}) {
    ASSERT_EQ(Multiply(gemm), CUBLAS_STATUS_SUCCESS);
    EXPECT_THAT(cudaDeviceSynchronize(), FailsWith(cudaErrorIllegalAddress, "cublasLtMatmul's"));
    EXPECT_EQ(Multiply(gemm), CUBLAS_STATUS_EXECUTION_FAILED);
    TheControl().recover();
  }
}

TEST_F(MatmulRulesTest, AQuerySpoilsACaptureAndIsCounted) {
  const TestGemm gemm = Valid();
  cudaStream_t stream = NewStream();
  const int64_t queries = TheControl().counters().heuristic_queries;
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), cudaSuccess);
  EXPECT_FALSE(IsOffered(gemm));
  cudaGraph_t graph = nullptr;
  EXPECT_EQ(cudaStreamEndCapture(stream, &graph), cudaErrorStreamCaptureInvalidated);
  EXPECT_EQ(TheControl().counters().heuristic_queries, queries + 1);
}

TEST_F(MatmulRulesTest, AFaultCanWithdrawEpilogues) {
  TheControl().set_fault(Fault::kNoEpilogues);
  TestGemm gemm = Valid();
  EXPECT_TRUE(IsOffered(gemm));
  gemm.epilogue = CUBLASLT_EPILOGUE_BIAS;
  EXPECT_FALSE(IsOffered(gemm));
}

}  // namespace
}  // namespace fp8serve::emulator::test
