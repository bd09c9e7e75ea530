temper_library(temper_gpus SOURCES gpus.cc DEPS temper_common wheel::cuda_headers ${CMAKE_DL_LIBS})
temper_program(temper-worker
  SOURCES link.cc main.cc supervisor.cc task.cc work.cc
  DEPS temper_gpus temper_grpc temper_flags)
