#pragma once

// What the bodies of the suite share.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kernels/backend.h"
#include "tests/kernels/attend_run.h"
#include "tests/kernels/checked_sink.h"
#include "tests/kernels/estimate.h"
#include "tests/kernels/linear_run.h"
#include "tests/kernels/op_references.h"
#include "tests/kernels/plain_cast.h"
#include "tests/kernels/rig.h"
#include "tests/kernels/row_cases.h"
#include "tests/support/test_devices.h"

// Names the case in the failures of this scope: TRACE_CASE("size " << size);
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument continues a chain of <<.
#define TRACE_CASE(parts) SCOPED_TRACE(::testing::Message() << parts)
