fp8serve_library(fp8serve_test_support
  SOURCES reference_numerics.cc test_devices.cc
  PUBLIC fp8serve_kernels GTest::gmock)
