temper_test(scheduler_test
  SOURCES scheduler_properties_test.cc scheduler_test.cc DEPS temper_scheduler rapidcheck)
temper_test(server_test SOURCES cluster_test.cc DEPS temper_server)
