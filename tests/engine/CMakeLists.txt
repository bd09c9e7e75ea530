add_subdirectory(ops)

temper_test(engine_test
  SOURCES config_test.cc engine_test.cc packing_test.cc planner_test.cc profile_test.cc schedule_test.cc
          nccl_log_test.cc
  DEPS temper_engine)
