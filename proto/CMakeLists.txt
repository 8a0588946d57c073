# Messages only: server/transport calls methods by their paths, so there are no gRPC stubs to build.

set(generated)
foreach(name inference health reflection fp8serve)
  set(stem ${PROJECT_BINARY_DIR}/generated/proto/${name}.pb)
  add_custom_command(
    OUTPUT ${stem}.cc ${stem}.h
    COMMAND protobuf::protoc -I${PROJECT_SOURCE_DIR} --cpp_out=${PROJECT_BINARY_DIR}/generated
            ${CMAKE_CURRENT_SOURCE_DIR}/${name}.proto
    DEPENDS ${name}.proto)
  list(APPEND generated ${stem}.cc)
endforeach()
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/generated)

add_library(fp8serve_proto STATIC ${generated})
target_include_directories(fp8serve_proto SYSTEM PUBLIC ${PROJECT_BINARY_DIR}/generated)
target_link_libraries(fp8serve_proto PUBLIC protobuf::libprotobuf)
target_compile_options(fp8serve_proto PRIVATE -O1)
set_target_properties(fp8serve_proto PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
