# Files named *_service.proto need gRPC. The others do not, and the engine links only those.
file(GLOB messages CONFIGURE_DEPENDS temper/v1/*.proto)
file(GLOB services CONFIGURE_DEPENDS temper/v1/*_service.proto)
list(FILTER messages EXCLUDE REGEX "_service\\.proto$")

add_library(temper_proto STATIC ${messages})
target_link_libraries(temper_proto PUBLIC protobuf::libprotobuf)
target_include_directories(temper_proto SYSTEM PUBLIC "${CMAKE_CURRENT_BINARY_DIR}")
target_compile_options(temper_proto PRIVATE -w)
protobuf_generate(TARGET temper_proto IMPORT_DIRS "${CMAKE_CURRENT_SOURCE_DIR}")
add_dependencies(generated temper_proto)

if(services)
  add_library(temper_grpc STATIC ${services})
  target_link_libraries(temper_grpc PUBLIC temper_proto gRPC::grpc++)
  target_compile_options(temper_grpc PRIVATE -w)
  protobuf_generate(TARGET temper_grpc IMPORT_DIRS "${CMAKE_CURRENT_SOURCE_DIR}")
  protobuf_generate(TARGET temper_grpc IMPORT_DIRS "${CMAKE_CURRENT_SOURCE_DIR}"
    LANGUAGE grpc GENERATE_EXTENSIONS .grpc.pb.h .grpc.pb.cc
    PLUGIN "protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>")
  add_dependencies(generated temper_grpc)
endif()
