add_executable(ops_bench ops_bench.cc timer.cc)
target_link_libraries(ops_bench PRIVATE temper_cuda_ops)
