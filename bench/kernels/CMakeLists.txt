add_executable(ops_bench fp8_bench.cc ops_bench.cc timer.cc)
target_link_libraries(ops_bench PRIVATE engine_ops)
