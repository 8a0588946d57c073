fp8serve_test_executable(families_test
  SOURCES fixtures_test.cc value_range_test.cc
  LIBRARIES fp8serve_loading_support)
fp8serve_add_device_test(families_test EMULATED_ARCHITECTURES 80 89 90)
