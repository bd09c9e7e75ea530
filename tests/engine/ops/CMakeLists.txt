temper_test(cuda_ops_test
  SOURCES attention_test.cc fp8_test.cc layers_test.cc limits_test.cc optimiser_test.cc
          products_test.cc twins.cc
  DEPS temper_cuda_ops temper_portable_ops)
