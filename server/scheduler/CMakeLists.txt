temper_library(temper_scheduler SOURCES devices.cc elastic.cc scheduler.cc)
