if(NOT FP8SERVE_SANITIZE STREQUAL "thread")
  return()
endif()

# The start of the mangled names of absl::Mutex's methods, which has Abseil's inline namespace.
find_file(ABSEIL_OPTIONS absl/base/options.h REQUIRED)
file(STRINGS ${ABSEIL_OPTIONS} namespace REGEX "^#define ABSL_OPTION_INLINE_NAMESPACE_NAME ")
string(REGEX REPLACE ".* " "" namespace ${namespace})
string(LENGTH ${namespace} length)
set(prefix _ZN4absl${length}${namespace}5Mutex)

# Protobuf's headers would give a map another layout under TSan than Debian's library has.
target_compile_options(fp8serve_proto PUBLIC -U__SANITIZE_THREAD__ -D_GLIBCXX_TSAN=1)

add_library(library_synchronisation OBJECT library_synchronisation.cc)
target_compile_definitions(library_synchronisation PRIVATE MUTEX_PREFIX="${prefix}")
target_link_libraries(library_synchronisation PUBLIC TBB::tbb absl::synchronization)
foreach(method 4LockEv 6UnlockEv 10ReaderLockEv 12ReaderUnlockEv 8LockWhenERKNS0_9ConditionE)
  target_link_options(library_synchronisation INTERFACE LINKER:--wrap=${prefix}${method})
endforeach()

foreach(program fp8serve server_test)
  target_link_libraries(${program} PRIVATE library_synchronisation)
endforeach()
