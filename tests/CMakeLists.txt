add_subdirectory(support)
add_subdirectory(cuda_emulator)

# Runs a test program whose bodies take a device: on each of the CPU's instruction sets and, where
# there is a CUDA toolkit, on the emulator posing as each of EMULATED_ARCHITECTURES.
function(fp8serve_add_device_test target)
  cmake_parse_arguments(ARG "" "" "EMULATED_ARCHITECTURES" ${ARGN})
  add_test(NAME ${target} COMMAND ${target} --gtest_brief=1)
  if(NOT TARGET fp8serve_cuda_emulated)
    return()
  endif()
  foreach(architecture IN LISTS ARG_EMULATED_ARCHITECTURES)
    set(name ${target}_emulated_sm${architecture})
    add_test(NAME ${name} COMMAND ${target} --gtest_brief=1)
    set(environment
      FP8SERVE_TEST_DEVICE=cuda
      FP8SERVE_CUDA_LIBRARY=$<TARGET_FILE:fp8serve_cuda_emulated>
      FP8SERVE_EMULATOR_ARCH=${architecture}
      FP8SERVE_EMULATOR_SEED=${architecture})
    set_tests_properties(${name} PROPERTIES LABELS cuda ENVIRONMENT "${environment}")
  endforeach()
endfunction()

add_subdirectory(kernels)
add_subdirectory(loading)
add_subdirectory(engine)
add_subdirectory(server)
add_subdirectory(clients)
