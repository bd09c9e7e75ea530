find_package(OpenSSL REQUIRED)

add_library(temper_reflected STATIC health.proto rpc_details.proto)
target_link_libraries(temper_reflected PUBLIC protobuf::libprotobuf)
target_include_directories(temper_reflected SYSTEM PUBLIC "${CMAKE_CURRENT_BINARY_DIR}")
target_compile_options(temper_reflected PRIVATE -w)
protobuf_generate(TARGET temper_reflected IMPORT_DIRS "${CMAKE_CURRENT_SOURCE_DIR}")
add_dependencies(generated temper_reflected)

temper_library(temper_scheduler SOURCES scheduler.cc)
temper_library(temper_server
  SOURCES access.cc cluster.cc cluster_jobs.cc dispatch.cc files.cc job_service.cc job_table.cc
          rpc_metrics.cc rpc_server.cc runs.cc store.cc
  DEPS temper_common temper_grpc temper_reflected temper_scheduler gRPC::grpc++_reflection
       OpenSSL::Crypto SQLite3::SQLite3)
temper_program(temper-controller SOURCES main.cc DEPS temper_server temper_flags)
