temper_library(temper_gpus SOURCES gpus.cc DEPS temper_common wheel::cuda_headers ${CMAKE_DL_LIBS})
temper_library(temper_report
  SOURCES report.cc report_chart.cc report_page.cc DEPS temper_common absl::str_format absl::time)
temper_library(temper_outbox SOURCES outbox.cc DEPS temper_common)
temper_program(temper-worker
  SOURCES checks.cc health.cc inputs.cc link.cc main.cc ranks.cc supervisor.cc task.cc work.cc
  DEPS temper_gpus temper_outbox temper_report temper_grpc temper_flags)
