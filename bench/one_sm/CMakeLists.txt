temper_library(one_sm_load SOURCES load.cu DEPS wheel::cudart)
add_executable(one_sm one_sm.cc)
target_link_libraries(one_sm PRIVATE one_sm_load temper_gpus absl::str_format)
