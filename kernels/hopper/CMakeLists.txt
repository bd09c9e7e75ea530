temper_library(temper_hopper SOURCES tensor_map.cc DEPS wheel::cudart)
