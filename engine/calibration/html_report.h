#pragma once

#include <string>

#include "engine/calibration/calibration.h"

namespace fp8serve {

inline constexpr const char* kCalibrationReportName = "calibration-report.html";

// One page that loads nothing: the totals, charts of error and amax by layer, and every matrix.
std::string HtmlReport(const Calibration& calibration);

}  // namespace fp8serve
