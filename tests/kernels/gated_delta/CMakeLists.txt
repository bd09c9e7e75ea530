add_library(gated_delta_testing OBJECT reference.cc run_kernels.cc)
target_link_libraries(gated_delta_testing PUBLIC wheel::cuda_headers GTest::gtest Threads::Threads)
set_source_files_properties(reference.cc emulator/emulator.cc emulator/instructions.cc
  emulator/wgmma.cc PROPERTIES COMPILE_OPTIONS -O3)

temper_test(gated_delta_test
  SOURCES gated_delta_test.cc host_test.cc
  DEPS gated_delta_testing temper_gated_delta)

# The same kernels and tests as plain C++, with the emulator's ptx.cuh found first.
foreach(library temper_gated_delta temper_gated_delta_common temper_gated_delta_hopper)
  get_target_property(sources ${library} SOURCES)
  list(APPEND kernels ${sources})
endforeach()
list(TRANSFORM kernels PREPEND "${PROJECT_SOURCE_DIR}/kernels/gated_delta/")
set_source_files_properties(${kernels} PROPERTIES
  LANGUAGE CXX COMPILE_OPTIONS "-Wno-unknown-pragmas;-fno-strict-aliasing")
temper_test(gated_delta_emulated_test
  SOURCES gated_delta_test.cc emulator/tma.cc emulator/emulator.cc emulator/instructions.cc
          emulator/wgmma.cc ${kernels} "${PROJECT_SOURCE_DIR}/kernels/hopper/tensor_map.cc"
  DEPS gated_delta_testing)
target_include_directories(gated_delta_emulated_test BEFORE PRIVATE emulator)
target_compile_definitions(gated_delta_emulated_test PRIVATE TEMPER_EMULATED)
