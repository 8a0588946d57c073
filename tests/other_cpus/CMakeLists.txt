# kernels/ and its tests alone, for the script `neon`: the server's libraries are not needed.
cmake_minimum_required(VERSION 3.25)
project(fp8serve_kernels_only LANGUAGES CXX)

set(CMAKE_BUILD_TYPE Release)
set(FP8SERVE_WERROR ON)
get_filename_component(root ../.. ABSOLUTE)
include(${root}/cmake/targets.cmake)
set(PROJECT_SOURCE_DIR ${root})

foreach(package Threads absl hwy TBB GTest)
  find_package(${package} REQUIRED)
endforeach()

function(fp8serve_add_device_test)
endfunction()

add_subdirectory(${root}/kernels kernels)
add_subdirectory(${root}/tests/support support)
add_subdirectory(${root}/tests/kernels tests)
