#include "tests/cuda_emulator/cublaslt/problem.h"

#include <initializer_list>
#include <utility>

#include "absl/strings/str_format.h"
#include "tests/cuda_emulator/runtime/number_formats.h"

namespace fp8serve::emulator {
namespace {

Refusal Invalid(std::string reason) { return {CUBLAS_STATUS_INVALID_VALUE, std::move(reason)}; }

Refusal Unsupported(std::string reason) { return {CUBLAS_STATUS_NOT_SUPPORTED, std::move(reason)}; }

Refusal NoAlgorithm(std::string reason) {
  return {CUBLAS_STATUS_NOT_SUPPORTED, std::move(reason), true};
}

bool IsFp8Type(cudaDataType type) { return BytesOf(type) == 1; }

bool IsBlockMode(cublasLtMatmulMatrixScale_t mode) {
  return mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F ||
         mode == CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F;
}

// Reads attributes through the real library, and remembers whether any read failed.
class AttributeReader {
 public:
  template <class T>
  T Get(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute) {
    return Read<T>(cublasLtMatmulDescGetAttribute, operation, attribute);
  }

  template <class T>
  T Get(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t attribute) {
    return Read<T>(cublasLtMatrixLayoutGetAttribute, layout, attribute);
  }

  bool failed() const { return failed_; }

 private:
  template <class T, class Getter, class Descriptor, class Attribute>
  T Read(Getter get, Descriptor descriptor, Attribute attribute) {
    T value = {};
    size_t written = 0;
    failed_ |= get(descriptor, attribute, &value, sizeof(T), &written) != CUBLAS_STATUS_SUCCESS;
    return value;
  }

  bool failed_ = false;
};

Refusal ReadDescriptors(const GemmDescriptors& descriptors, GemmProblem& problem) {
  cublasLtMatmulDesc_t operation = descriptors.operation;
  if (operation == nullptr || descriptors.a == nullptr || descriptors.b == nullptr ||
      descriptors.c == nullptr || descriptors.d == nullptr) {
    return Invalid("a descriptor is null");
  }
  AttributeReader reader;
  bool plain_layouts = true;
  const auto operand = [&](cublasLtMatrixLayout_t layout, cublasLtMatmulDescAttributes_t scale,
                           cublasLtMatmulDescAttributes_t mode) {
    plain_layouts &=
        reader.Get<int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_ORDER) == CUBLASLT_ORDER_COL &&
        reader.Get<int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) == 1;
    return GemmOperand{{reader.Get<cudaDataType>(layout, CUBLASLT_MATRIX_LAYOUT_TYPE),
                        reader.Get<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_ROWS),
                        reader.Get<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_COLS),
                        reader.Get<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_LD)},
                       false,
                       reader.Get<const void*>(operation, scale),
                       reader.Get<cublasLtMatmulMatrixScale_t>(operation, mode)};
  };
  const auto number = [&](cublasLtMatmulDescAttributes_t attribute) {
    return reader.Get<int32_t>(operation, attribute);
  };
  problem.a = operand(descriptors.a, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
                      CUBLASLT_MATMUL_DESC_A_SCALE_MODE);
  problem.b = operand(descriptors.b, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
                      CUBLASLT_MATMUL_DESC_B_SCALE_MODE);
  problem.c = operand(descriptors.c, CUBLASLT_MATMUL_DESC_C_SCALE_POINTER,
                      CUBLASLT_MATMUL_DESC_C_SCALE_MODE);
  problem.d = operand(descriptors.d, CUBLASLT_MATMUL_DESC_D_SCALE_POINTER,
                      CUBLASLT_MATMUL_DESC_D_SCALE_MODE);
  problem.a.transposed = number(CUBLASLT_MATMUL_DESC_TRANSA) != CUBLAS_OP_N;
  problem.b.transposed = number(CUBLASLT_MATMUL_DESC_TRANSB) != CUBLAS_OP_N;
  problem.c.transposed = number(CUBLASLT_MATMUL_DESC_TRANSC) != CUBLAS_OP_N;
  problem.m = problem.d.layout.rows;
  problem.n = problem.d.layout.columns;
  problem.k = problem.a.transposed ? problem.a.layout.rows : problem.a.layout.columns;
  problem.epilogue = number(CUBLASLT_MATMUL_DESC_EPILOGUE);
  problem.bias = problem.has_bias()
                     ? reader.Get<const void*>(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER)
                     : nullptr;
  const int32_t bias_type = number(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE);
  const cudaDataType c_type = problem.c.layout.type;
  problem.bias_type = bias_type >= 0                          ? static_cast<cudaDataType>(bias_type)
                      : problem.fp8() && c_type == CUDA_R_32F ? CUDA_R_16BF
                                                              : c_type;
  problem.amax = reader.Get<float*>(operation, CUBLASLT_MATMUL_DESC_AMAX_D_POINTER);
  problem.fast_accumulation = reader.Get<int8_t>(operation, CUBLASLT_MATMUL_DESC_FAST_ACCUM) != 0;
  const int32_t pointer_mode = number(CUBLASLT_MATMUL_DESC_POINTER_MODE);
  problem.scalars_on_device = pointer_mode == CUBLASLT_POINTER_MODE_DEVICE;
  const bool fp32_arithmetic = number(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE) == CUBLAS_COMPUTE_32F &&
                               number(CUBLASLT_MATMUL_DESC_SCALE_TYPE) == CUDA_R_32F;

  if (reader.failed()) return Invalid("a descriptor cannot be read");
  if (!fp32_arithmetic) return Unsupported("the compute and scale types must be 32F");
  if (!plain_layouts) return Unsupported("the emulator has only single column-major matrices");
  if (pointer_mode > CUBLASLT_POINTER_MODE_DEVICE) {
    return Unsupported("the emulator has no vector of alphas");
  }
  return {};
}

Refusal CheckShapes(const GemmProblem& problem, int /*architecture*/) {
  const auto is = [](const GemmOperand& operand, int64_t rows, int64_t columns) {
    if (operand.transposed) std::swap(rows, columns);
    return operand.layout.rows == rows && operand.layout.columns == columns;
  };
  if (problem.c.transposed) return Unsupported("C cannot be transposed");
  if (problem.m <= 0 || problem.n <= 0 || problem.k <= 0) return Invalid("a dimension is empty");
  if (!is(problem.a, problem.m, problem.k) || !is(problem.b, problem.k, problem.n) ||
      !is(problem.c, problem.m, problem.n)) {
    return Invalid("the shapes of op(A), op(B), C and D do not agree");
  }
  for (const GemmOperand* operand : {&problem.a, &problem.b, &problem.c, &problem.d}) {
    const MatrixLayout& layout = operand->layout;
    if (layout.ld < layout.rows) {
      return Invalid(absl::StrFormat("a leading dimension of %d is less than its %d rows",
                                     layout.ld, layout.rows));
    }
  }
  return {};
}

Refusal CheckTypes(const GemmProblem& problem, int architecture) {
  const cudaDataType a = problem.a.layout.type;
  const cudaDataType b = problem.b.layout.type;
  const cudaDataType c = problem.c.layout.type;
  const cudaDataType d = problem.d.layout.type;
  if (BytesOf(c) < 2) return Unsupported("C must be FP32, FP16 or BF16");
  if (!problem.fp8()) {
    if (BytesOf(a) == 0 || a != b || c != d || (d != a && d != CUDA_R_32F)) {
      return Unsupported("without FP8, A and B share a type, and C and D have that or FP32");
    }
    if (problem.has_bias() && problem.bias_type != d) {
      return Unsupported("without FP8, the bias has the type of D");
    }
    return {};
  }
  if (architecture < 89) return Unsupported("FP8 needs sm_89 or later");
  if (!IsFp8Type(a) || !IsFp8Type(b)) return Unsupported("FP8 cannot multiply a wider type");
  if (a == CUDA_R_8F_E5M2 && b == a) return Unsupported("E5M2 cannot multiply E5M2");
  if (d != c && !(IsFp8Type(d) && c != CUDA_R_32F)) {
    return Unsupported("D must have the type of C, or be FP8 with a 16-bit C");
  }
  if (d == CUDA_R_8F_E5M2 && a != d && b != d) return Unsupported("an E5M2 D needs an E5M2 input");
  if (problem.has_bias() && problem.bias_type != (c == CUDA_R_16F ? c : CUDA_R_16BF)) {
    return Unsupported("with FP8, the bias is FP16 for an FP16 C and otherwise BF16");
  }
  if (architecture != 100 && (!problem.a.transposed || problem.b.transposed)) {
    return Unsupported("FP8 needs the TN layout on this GPU");
  }
  return {};
}

Refusal CheckFp8Alignment(const GemmProblem& problem, int /*architecture*/) {
  if (!problem.fp8()) return {};
  for (const GemmOperand* operand : {&problem.a, &problem.b, &problem.c, &problem.d}) {
    const MatrixLayout& layout = operand->layout;
    const int64_t bytes = BytesOf(layout.type);
    if (layout.rows * bytes % 16 != 0 || layout.ld * bytes % 16 != 0) {
      return NoAlgorithm(absl::StrFormat(
          "with FP8, %d rows and a leading dimension of %d must be multiples of 16 bytes",
          layout.rows, layout.ld));
    }
  }
  return {};
}

Refusal CheckScales(const GemmProblem& problem, int architecture) {
  constexpr auto kScalar = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
  for (const GemmOperand* operand : {&problem.a, &problem.b, &problem.c, &problem.d}) {
    const bool takes_scale =
        operand == &problem.c ? problem.fp8() : IsFp8Type(operand->layout.type);
    if (!takes_scale && (operand->scale != nullptr || operand->scale_mode != kScalar)) {
      return Invalid("a tensor that is not FP8 has a scale");
    }
  }
  const bool fp8_output = IsFp8Type(problem.d.layout.type);
  if (problem.amax != nullptr && !fp8_output) return Invalid("an amax needs an FP8 D");
  if (problem.c.scale_mode != kScalar || problem.d.scale_mode != kScalar) {
    return Unsupported("the emulator has only scalar scales for C and D");
  }

  const auto a = problem.a.scale_mode;
  const auto b = problem.b.scale_mode;
  if (a != b && !(IsBlockMode(a) && IsBlockMode(b))) {
    return Unsupported("the scale modes of A and B do not go together");
  }
  if (a == kScalar) return {};
  if (a == CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0) {
    return architecture >= 100 ? Refusal{} : Unsupported("MXFP8 needs sm_100 or later");
  }
  if (a != CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F && !IsBlockMode(a)) {
    return Unsupported("this scale mode is not for FP8");
  }
  if (architecture != 90) return Unsupported("vector and block scales need sm_90");
  if (fp8_output) return Unsupported("vector and block scales cannot give an FP8 D");
  if (!IsBlockMode(a)) return {};
  if (a == b && a == CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F) {
    return Unsupported("A and B cannot both have 128 x 128 blocks");
  }
  if (problem.fast_accumulation) return Unsupported("block scales exclude fast accumulation");
  if ((problem.epilogue & ~(CUBLASLT_EPILOGUE_DEFAULT | CUBLASLT_EPILOGUE_BIAS)) != 0) {
    return Unsupported("block scales exclude a fused activation");
  }
  // The manual asks for multiples of 4, and Transformer Engine found these.
  const int64_t n_multiple = b == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F ? 8 : 4;
  if (problem.m % 8 != 0 || problem.n % n_multiple != 0) {
    return NoAlgorithm(
        absl::StrFormat("with block scales, m = %d must be a multiple of 8 and n = %d of %d",
                        problem.m, problem.n, n_multiple));
  }
  return {};
}

Refusal CheckEpilogue(const GemmProblem& problem, int /*architecture*/) {
  for (const uint32_t known :
       {CUBLASLT_EPILOGUE_DEFAULT, CUBLASLT_EPILOGUE_BIAS, CUBLASLT_EPILOGUE_RELU,
        CUBLASLT_EPILOGUE_RELU_BIAS, CUBLASLT_EPILOGUE_GELU, CUBLASLT_EPILOGUE_GELU_BIAS}) {
    if (problem.epilogue == known) return {};
  }
  return Unsupported("the emulator has no auxiliary outputs or gradient epilogues");
}

}  // namespace

bool GemmProblem::fp8() const { return IsFp8Type(a.layout.type) || IsFp8Type(b.layout.type); }

Refusal ReadProblem(const GemmDescriptors& descriptors, int architecture, GemmProblem& problem) {
  if (Refusal refusal = ReadDescriptors(descriptors, problem)) return refusal;
  for (const auto check :
       {CheckShapes, CheckTypes, CheckEpilogue, CheckScales, CheckFp8Alignment}) {
    if (Refusal refusal = check(problem, architecture)) return refusal;
  }
  return {};
}

}  // namespace fp8serve::emulator
