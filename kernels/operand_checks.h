#pragma once

// What every back end refuses, in the same words.

#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "kernels/matrix.h"
#include "kernels/ops.h"

namespace fp8serve {

inline absl::Status CheckWeightParts(std::span<const HostMatrix> parts) {
  if (parts.empty()) return absl::InvalidArgumentError("a weight needs at least one part");
  const HostMatrix& first = parts.front();
  for (const HostMatrix& part : parts) {
    if (part.dtype != first.dtype || part.columns != first.columns ||
        (IsFp8(part.dtype) && part.block_columns != first.block_columns)) {
      return absl::InvalidArgumentError("a weight's parts differ in dtype, columns or blocks");
    }
    if (part.rows < 1 || part.columns < 1 ||
        std::ssize(part.data) != part.rows * part.columns * ElementBytes(part.dtype)) {
      return absl::InvalidArgumentError("a weight's data does not match its shape");
    }
    if (IsFp8(part.dtype) &&
        (part.block_rows < 1 || part.block_columns < 1 ||
         (part.column_blocks() > 1 && part.block_columns % kScaleBlockAlignment != 0) ||
         std::ssize(part.scales) != CeilDiv(part.rows, part.block_rows) * part.column_blocks())) {
      return absl::InvalidArgumentError("an FP8 weight's scales do not match its blocks");
    }
  }
  return absl::OkStatus();
}

inline absl::Status CheckLinearInputs(const LinearOp& op) {
  if (op.weight == nullptr || op.input.present() == op.quantized_input.codes.present()) {
    return absl::InvalidArgumentError("a linear operation needs a weight and exactly one input");
  }
  return absl::OkStatus();
}

// For a weight of [outputs, inputs].
inline absl::Status CheckLinearShapes(const LinearOp& op, DType weight_dtype, int64_t outputs,
                                      int64_t inputs) {
  const Matrix& input = op.input.present() ? op.input : op.quantized_input.codes;
  if (input.columns != inputs || op.output.columns != outputs) {
    return absl::InvalidArgumentError(absl::StrCat("a weight of [", outputs, ", ", inputs,
                                                   "] cannot turn ", input.columns,
                                                   " columns into ", op.output.columns));
  }
  if (!op.input.present() && !IsFp8(weight_dtype)) {
    return absl::InvalidArgumentError("FP8 activations need an FP8 weight");
  }
  return absl::OkStatus();
}

inline absl::Status CheckAttention(const AttendOp& op) {
  if (op.head_size < 1 || op.head_size > kMaxHeadSize) {
    return absl::InvalidArgumentError(
        absl::StrCat("the head size must be 1 to ", kMaxHeadSize, ", not ", op.head_size));
  }
  if (op.heads < 1 || op.kv_heads < 1 || op.heads % op.kv_heads != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat(op.heads, " query heads cannot share ", op.kv_heads, " key and value heads"));
  }
  return absl::OkStatus();
}

inline absl::Status CheckLiveRows(int64_t live_rows, int64_t program_rows) {
  if (live_rows < 1 || live_rows > program_rows) {
    return absl::InvalidArgumentError(
        absl::StrCat("a program of ", program_rows, " rows cannot run ", live_rows));
  }
  return absl::OkStatus();
}

}  // namespace fp8serve
