find_package(Protobuf REQUIRED)
add_subdirectory(${PROJECT_SOURCE_DIR}/proto ${PROJECT_BINARY_DIR}/proto)

find_package(CLI11 REQUIRED)
pkg_check_modules(GRPC REQUIRED IMPORTED_TARGET grpc++)
pkg_check_modules(PROMETHEUS REQUIRED IMPORTED_TARGET prometheus-cpp-core)
find_library(CIVETWEB civetweb REQUIRED)

# The only code that sees gRPC's headers.
fp8serve_library(fp8serve_transport
  SOURCES
    support/cpu_quota.cc
    support/heap.cc
    support/log.cc
    support/task_thread.cc
    support/text.cc
    transport/call.cc
    transport/client.cc
    transport/grpc_support.cc
    transport/rpc_server.cc
    transport/tokens.cc
    transport/wire.cc
  PUBLIC fp8serve_backend_api protobuf::libprotobuf Threads::Threads
  PRIVATE PkgConfig::GRPC spdlog::spdlog)

fp8serve_library(fp8serve_server
  SOURCES
    batching/batch_queue.cc
    batching/batcher.cc
    metrics/http_endpoint.cc
    metrics/model_metrics.cc
    metrics/scrape.cc
    models/devices.cc
    models/model_catalog.cc
    models/model_registry.cc
    models/state_directory.cc
    rpc/health_service.cc
    rpc/infer_reply.cc
    rpc/infer_request.cc
    rpc/infer_service.cc
    rpc/infer_wire.cc
    rpc/metadata_service.cc
    rpc/reflection_service.cc
    rpc/repository_service.cc
    rpc/scaling_service.cc
    rpc/shared_memory.cc
    rpc/shared_memory_service.cc
    server.cc
  PUBLIC fp8serve_engine fp8serve_proto fp8serve_transport PkgConfig::PROMETHEUS
  PRIVATE ${CIVETWEB})
target_compile_definitions(fp8serve_server PUBLIC FP8SERVE_VERSION="${PROJECT_VERSION}")

# The only code that sees CLI11, which is slow to optimise and runs once.
fp8serve_library(fp8serve_command_line
  SOURCES cli/command_line.cc
  PUBLIC fp8serve_backend_api
  PRIVATE CLI11::CLI11 absl::cord fp8serve_transport)
target_compile_options(fp8serve_command_line PRIVATE -O0)

add_executable(fp8serve
  cli/bench_command.cc
  cli/calibrate_command.cc
  cli/common_flags.cc
  cli/demo_command.cc
  cli/flags.cc
  cli/health_command.cc
  cli/infer_command.cc
  cli/inspect_command.cc
  cli/interruption.cc
  cli/load_generator.cc
  cli/main.cc
  cli/npy_file.cc
  cli/progress_bar.cc
  cli/requests.cc
  cli/scales_command.cc
  cli/serve_command.cc
  cli/text_table.cc)
target_link_libraries(fp8serve PRIVATE
  fp8serve_calibration fp8serve_server fp8serve_command_line PkgConfig::RE2)
target_compile_options(fp8serve PRIVATE -O1)
fp8serve_configure_target(fp8serve)

set_target_properties(fp8serve fp8serve_server PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
