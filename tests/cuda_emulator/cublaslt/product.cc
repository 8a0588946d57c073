#include "tests/cuda_emulator/cublaslt/product.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>
#include <vector>

#include "absl/strings/str_format.h"
#include "tests/cuda_emulator/runtime/memory.h"
#include "tests/cuda_emulator/runtime/number_formats.h"

namespace fp8serve::emulator {
namespace {

int64_t CountOf(int64_t total, int64_t piece) { return (total + piece - 1) / piece; }

// Checked access to device memory. After the first hazard it reads zeros and writes nothing.
class GemmMemory {
 public:
  explicit GemmMemory(int device) : device_(device) {}

  bool Use(const char* name, const void* pointer, size_t bytes, Access access) {
    if (!outcome_.ok()) return false;
    const Hazard hazard = TheMemory().Use(device_, pointer, bytes, access);
    if (hazard == Hazard::kNone) return true;
    outcome_ = DescribeHazard(hazard, absl::StrFormat("cublasLtMatmul's %s at %p", name, pointer));
    return false;
  }

  // Packed, and column-major like the source.
  std::vector<float> Read(const char* name, const void* data, const MatrixLayout& layout) {
    std::vector<float> values(layout.rows * layout.columns);
    const size_t bytes = BytesOf(layout.type);
    for (int64_t j = 0; j < layout.columns; ++j) {
      const void* column = static_cast<const std::byte*>(data) + j * layout.ld * bytes;
      if (!Use(name, column, layout.rows * bytes, Access::kRead)) break;
      Widen(layout.type, column, layout.rows, &values[j * layout.rows]);
    }
    return values;
  }

  std::vector<float> ReadFloats(const char* name, const void* data, int64_t count) {
    return Read(name, data, {CUDA_R_32F, count, 1, count});
  }

  float ReadScalar(const char* name, const void* pointer, float if_null) {
    return pointer == nullptr ? if_null : ReadFloats(name, pointer, 1)[0];
  }

  const Outcome& outcome() const { return outcome_; }

 private:
  int device_;
  Outcome outcome_;
};

// A or B as `lines` lines of k values: the rows of op(A), or the columns of op(B).
struct Factor {
  std::vector<float> values;
  int64_t block;              // of k that shares a scale
  std::vector<float> scales;  // [lines][blocks]
};

std::vector<float> ReadScales(GemmMemory& memory, const GemmOperand& operand, int64_t lines,
                              int64_t blocks) {
  std::vector<float> scales(lines * blocks);
  const auto fill = [&](const auto& scale_at) {
    for (int64_t i = 0; i < lines * blocks; ++i) scales[i] = scale_at(i / blocks, i % blocks);
  };
  const int64_t padded_blocks = CountOf(blocks, 4) * 4;
  if (operand.scale_mode == CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F) {
    return memory.ReadFloats("scales", operand.scale, lines);
  }
  if (operand.scale_mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F) {
    const auto stored = memory.ReadFloats("scales", operand.scale, blocks * lines);
    fill([&](int64_t line, int64_t block) { return stored[block * lines + line]; });
  } else if (operand.scale_mode == CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F) {
    const auto stored =
        memory.ReadFloats("scales", operand.scale, CountOf(lines, 128) * padded_blocks);
    fill([&](int64_t line, int64_t block) { return stored[line / 128 * padded_blocks + block]; });
  } else if (operand.scale_mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0) {
    const auto* stored = static_cast<const uint8_t*>(operand.scale);
    if (!memory.Use("scales", stored, CountOf(lines, 128) * 128 * padded_blocks, Access::kRead)) {
      return scales;
    }
    fill([&](int64_t line, int64_t block) {
      const int64_t tile = line / 128 * (padded_blocks / 4) + block / 4;
      const int code = stored[tile * 512 + line % 32 * 16 + line % 128 / 32 * 4 + block % 4];
      return code == 255 ? NAN : std::ldexp(1.0F, code - 127);
    });
  } else {
    std::ranges::fill(scales, memory.ReadScalar("scale", operand.scale, 1.0F));
  }
  return scales;
}

Factor ReadFactor(GemmMemory& memory, const char* name, const GemmOperand& operand,
                  const void* data, bool k_contiguous, int64_t lines, int64_t k) {
  Factor factor = {memory.Read(name, data, operand.layout), k};
  if (!k_contiguous) {
    const std::vector<float> stored = factor.values;
    for (int64_t i = 0; i < lines * k; ++i) factor.values[i] = stored[i % k * lines + i / k];
  }
  if (operand.scale_mode == CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0) factor.block = 32;
  if (operand.scale_mode >= CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F) factor.block = 128;
  factor.scales = ReadScales(memory, operand, lines, CountOf(k, factor.block));
  return factor;
}

float Dot(const float* a, const float* b, int64_t count) {
  constexpr int kWidth = 16;
  float sums[kWidth] = {};
  int64_t i = 0;
  for (; i + kWidth <= count; i += kWidth) {
    for (int j = 0; j < kWidth; ++j) sums[j] += a[i + j] * b[i + j];
  }
  float sum = 0.0F;
  for (; i < count; ++i) sum += a[i] * b[i];
  for (int j = 0; j < 4; ++j) sum += (sums[j] + sums[j + 4]) + (sums[j + 8] + sums[j + 12]);
  return sum;
}

// FP8 tensor cores of sm_89 and sm_90 keep about 14 bits of a sum that is never promoted.
float TruncatingDot(const float* a, const float* b, int64_t count) {
  constexpr int64_t kStep = 32;
  constexpr uint32_t kKeptBits = ~0U << 10;
  float sum = 0.0F;
  for (int64_t i = 0; i < count; i += kStep) {
    sum += Dot(a + i, b + i, std::min(kStep, count - i));
    sum = std::bit_cast<float>(std::bit_cast<uint32_t>(sum) & kKeptBits);
  }
  return sum;
}

float RoundedTo(cudaDataType type, float value) {
  alignas(float) std::byte stored[sizeof(float)];
  Narrow(type, value, stored);
  Widen(type, stored, 1, &value);
  return value;
}

// alpha * sA * sB * op(A) op(B), packed and column-major.
std::vector<float> ScaledProduct(const GemmCall& call, const Factor& a, const Factor& b,
                                 float alpha) {
  const int64_t m = call.problem.m;
  const int64_t n = call.problem.n;
  const int64_t k = call.problem.k;
  const GemmAlgorithm& algorithm = call.algorithm;
  const int architecture = TheMachine().architecture.number;
  const bool truncates = call.problem.fast_accumulation && call.problem.fp8() && architecture <= 90;
  const bool rounds = algorithm.reduction == CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE;
  const int64_t blocks = CountOf(k, a.block);
  const int64_t used_k = algorithm.id == kFlawedAlgorithm ? k - k % algorithm.splits : k;
  const int64_t split_k = CountOf(CountOf(k, algorithm.splits), 16) * 16;

  std::vector<float> product(m * n);
  for (int64_t begin = 0; begin < used_k;) {
    const int64_t block = begin / a.block;
    const int64_t end = std::min({(begin / split_k + 1) * split_k, (block + 1) * a.block, used_k});
    for (int64_t i = 0; i < m; ++i) {
      const float* row = &a.values[i * k + begin];
      for (int64_t j = 0; j < n; ++j) {
        const float* column = &b.values[j * k + begin];
        const float sum =
            truncates ? TruncatingDot(row, column, end - begin) : Dot(row, column, end - begin);
        const float part =
            sum * a.scales[i * blocks + block] * b.scales[j * blocks + block] * alpha;
        product[j * m + i] += rounds ? RoundedTo(call.problem.c.layout.type, part) : part;
      }
    }
    begin = end;
  }
  return product;
}

float ApplyActivation(uint32_t epilogue, float x) {
  if ((epilogue & CUBLASLT_EPILOGUE_RELU) != 0) return std::fmax(x, 0.0F);
  if ((epilogue & CUBLASLT_EPILOGUE_GELU) == 0) return x;
  const float factor = std::sqrt(2.0F / std::numbers::pi_v<float>);
  return 0.5F * x * (1.0F + std::tanh(factor * (x + 0.044715F * x * x * x)));
}

// Any algorithm may overwrite any of the workspace. Both ends are enough to show that.
void SpoilWorkspace(GemmMemory& memory, const GemmCall& call) {
  const size_t bytes = std::min<size_t>(call.workspace_bytes, 256);
  if (bytes == 0) return;
  auto* first = static_cast<std::byte*>(call.workspace);
  for (std::byte* part : {first, first + call.workspace_bytes - bytes}) {
    if (memory.Use("workspace", part, bytes, Access::kWrite)) std::memset(part, kPoisonByte, bytes);
  }
}

// On sm_100, algorithm 66 is wrong beside any other user of tensor memory. To the race detector
// it writes that memory, and other products read it.
Outcome UseTensorMemory(const GemmAlgorithm& algorithm, int device) {
  static Cell tensor_memory[kMostDevices];
  if (TheMachine().architecture.number != 100) return {};
  const Access access = algorithm.id == kFlawedAlgorithm ? Access::kWrite : Access::kRead;
  return DescribeHazard(TheRaceDetector().Record<1>(tensor_memory, device, 1, access, 0),
                        "the use of tensor memory by cuBLASLt's algorithm 66");
}

}  // namespace

Outcome RunGemm(const GemmCall& call, int device) {
  ++TheMachine().counters.gemms;
  if (Outcome shared = UseTensorMemory(call.algorithm, device); !shared.ok()) return shared;
  const GemmProblem& problem = call.problem;
  const int64_t m = problem.m;
  GemmMemory memory(device);
  SpoilWorkspace(memory, call);
  float alpha = memory.ReadScalar("alpha", call.device_alpha, call.alpha);
  if (HasFault(Fault::kWrongGemm)) alpha *= 1.25F;
  const float beta = memory.ReadScalar("beta", call.device_beta, call.beta);
  const float c_scale = memory.ReadScalar("scale", problem.c.scale, 1.0F);
  const float d_scale = memory.ReadScalar("scale", problem.d.scale, 1.0F);
  if (call.algorithm.id == kFlawedAlgorithm && beta != 0.0F && c_scale == 0.0F) {
    return {cudaErrorLaunchTimeout, "cuBLASLt's algorithm 66 hangs if C's scale is 0"};
  }

  const Factor a = ReadFactor(memory, "A", problem.a, call.a, problem.a.transposed, m, problem.k);
  const Factor b =
      ReadFactor(memory, "B", problem.b, call.b, !problem.b.transposed, problem.n, problem.k);
  std::vector<float> c;
  std::vector<float> bias;
  if (beta != 0.0F) c = memory.Read("C", call.c, problem.c.layout);
  if (problem.has_bias()) bias = memory.Read("bias", problem.bias, {problem.bias_type, m, 1, m});
  // Whether the library clears an old amax is not known, so here it stays.
  float amax = memory.ReadScalar("amax", problem.amax, 0.0F);
  const std::vector<float> product = ScaledProduct(call, a, b, alpha);

  const MatrixLayout& d = problem.d.layout;
  const size_t bytes = BytesOf(d.type);
  for (int64_t j = 0; j < problem.n; ++j) {
    std::byte* column = static_cast<std::byte*>(call.d) + j * d.ld * bytes;
    if (!memory.Use("D", column, m * bytes, Access::kWrite)) break;
    for (int64_t i = 0; i < m; ++i) {
      float value = product[j * m + i];
      if (!c.empty()) value += beta * c_scale * c[j * m + i];
      if (!bias.empty()) value += bias[i];
      value = ApplyActivation(problem.epilogue, value);
      amax = std::max(amax, std::abs(value));
      Narrow(d.type, value * d_scale, column + i * bytes);
    }
  }
  if (problem.amax != nullptr && memory.Use("amax", problem.amax, sizeof(amax), Access::kWrite)) {
    *problem.amax = amax;
  }
  return memory.outcome();
}

}  // namespace fp8serve::emulator
