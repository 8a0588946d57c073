fp8serve_library(fp8serve_cpu
  SOURCES host_arrays.cc
  PUBLIC fp8serve_backend_api
  PRIVATE hwy::hwy TBB::tbb)
