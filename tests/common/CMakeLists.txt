temper_test(common_test SOURCES job_file_test.cc system_test.cc DEPS temper_common)
