temper_library(temper_gpus SOURCES gpus.cc DEPS temper_common wheel::cuda_headers ${CMAKE_DL_LIBS})
add_library(temper_event_proto STATIC tensorboard.proto)
target_link_libraries(temper_event_proto PUBLIC protobuf::libprotobuf)
target_include_directories(temper_event_proto SYSTEM PUBLIC "${CMAKE_CURRENT_BINARY_DIR}")
target_compile_options(temper_event_proto PRIVATE -w)
protobuf_generate(TARGET temper_event_proto IMPORT_DIRS "${CMAKE_CURRENT_SOURCE_DIR}")
add_dependencies(generated temper_event_proto)
temper_library(temper_report
  SOURCES report.cc report_page.cc tensorboard.cc
  DEPS temper_curves temper_event_proto absl::crc32c absl::str_format absl::time)
temper_library(temper_outbox SOURCES outbox.cc DEPS temper_common)
temper_program(temper-worker
  SOURCES checks.cc delivery.cc health.cc inputs.cc link.cc main.cc ranks.cc recorder.cc
          supervisor.cc task.cc work.cc
  DEPS temper_gpus temper_outbox temper_report temper_grpc temper_flags)
