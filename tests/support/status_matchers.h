#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <stdexcept>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"

namespace fp8serve {

inline absl::Status StatusOf(const absl::Status& status) { return status; }

template <class T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// For set-up that a test cannot go on without. GoogleTest reports the exception as its failure.
inline void MustSucceed(const absl::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.ToString());
}

template <class T>
T ValueOf(absl::StatusOr<T> result) {
  MustSucceed(result.status());
  return *std::move(result);
}

// EXPECT_TRUE(FailsWith(result, code, {"each", "of these", "in the message"}))
template <class Result>
testing::AssertionResult FailsWith(const Result& result, absl::StatusCode code,
                                   std::initializer_list<std::string> fragments = {}) {
  const absl::Status status = StatusOf(result);
  if (status.code() != code) {
    return testing::AssertionFailure() << "expected " << code << ", got " << status;
  }
  for (const std::string& fragment : fragments) {
    if (!absl::StrContains(status.message(), fragment)) {
      return testing::AssertionFailure() << "no \"" << fragment << "\" in " << status;
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace fp8serve

#define EXPECT_OK(expression) EXPECT_EQ(::fp8serve::StatusOf(expression), absl::OkStatus())
#define ASSERT_OK(expression) ASSERT_EQ(::fp8serve::StatusOf(expression), absl::OkStatus())
