# How the service is compiled: the daemons, the CLI, and their tests and benchmarks.

# Parsing these takes three quarters of the time that most of its files compile in.
file(CONFIGURE OUTPUT service_headers.cc CONTENT "")
add_library(temper_service_headers STATIC "${CMAKE_CURRENT_BINARY_DIR}/service_headers.cc")
target_link_libraries(temper_service_headers
  PUBLIC protobuf::libprotobuf gRPC::grpc++ Threads::Threads)
target_precompile_headers(temper_service_headers PRIVATE
  <algorithm> <chrono> <filesystem> <fstream> <functional> <iostream> <map> <thread>
  <absl/log/absl_log.h> <absl/status/statusor.h> <absl/strings/str_format.h>
  <absl/strings/str_join.h> <absl/strings/str_split.h> <absl/synchronization/mutex.h>
  <google/protobuf/descriptor.pb.h> <google/protobuf/json/json.h> <google/protobuf/struct.pb.h>
  <google/protobuf/timestamp.pb.h> <grpcpp/grpcpp.h>)

set(TEMPER_SANITIZE "$ENV{TEMPER_SANITIZE}" CACHE STRING "thread or address, for the service")
if(TEMPER_SANITIZE)
  # Abseil and protobuf are prebuilt, and their headers lay types out otherwise if they see a
  # sanitizer.
  target_compile_options(temper_service_headers PUBLIC
    -fsanitize=${TEMPER_SANITIZE} -g1 -fno-omit-frame-pointer -Wno-error
    -U__SANITIZE_THREAD__ -U__SANITIZE_ADDRESS__ -U__has_feature -Wno-builtin-macro-redefined)
  # Static, so that the tests can still preload their own libraries.
  target_link_options(temper_service_headers PUBLIC
    -fsanitize=${TEMPER_SANITIZE} -static-libasan -static-libtsan)
endif()
if(TEMPER_SANITIZE STREQUAL thread)
  add_library(temper_seen_mutex OBJECT tools/sanitizers/thread.cc)
  target_link_libraries(temper_seen_mutex PRIVATE absl::synchronization)
  target_link_libraries(temper_service_headers
    INTERFACE $<TARGET_OBJECTS:temper_seen_mutex> ${CMAKE_DL_LIBS})
  target_link_options(temper_service_headers INTERFACE -rdynamic)
  add_dependencies(temper_service_headers temper_seen_mutex)
endif()

# Does nothing to a target of the engine or the kernels.
function(temper_compile_as_service name)
  file(RELATIVE_PATH folder "${PROJECT_SOURCE_DIR}" "${CMAKE_CURRENT_SOURCE_DIR}")
  if(folder MATCHES "^(tests/)?(common|curves|server|worker|client)|^bench/cluster")
    target_link_libraries(${name} PRIVATE temper_service_headers)
    target_precompile_headers(${name} REUSE_FROM temper_service_headers)
    # A program's -fPIE would not match the precompiled header.
    target_compile_options(${name} PRIVATE -fPIC)
  endif()
endfunction()
