#pragma once

#include <cstdint>
#include <string>

#include "server/models/model_registry.h"

namespace fp8serve {

// Every metric in Prometheus's text format. Gauges and scales are read now, not kept.
std::string ScrapeMetrics(ModelRegistry& registry, int64_t unsent_bytes);

}  // namespace fp8serve
