temper_test(common_test
  SOURCES job_file_test.cc paths_test.cc system_test.cc text_test.cc DEPS temper_common)
