# The headers that both back ends share.
add_library(fp8serve_backend_api INTERFACE)
target_include_directories(fp8serve_backend_api INTERFACE ${PROJECT_SOURCE_DIR})
target_link_libraries(fp8serve_backend_api INTERFACE
  absl::status absl::statusor absl::strings absl::str_format absl::synchronization)

add_subdirectory(cpu)
add_subdirectory(cuda)

fp8serve_library(fp8serve_kernels
  SOURCES cuda_loader.cc
  PUBLIC fp8serve_backend_api fp8serve_cpu
  PRIVATE ${CMAKE_DL_LIBS})
