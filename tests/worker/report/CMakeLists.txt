temper_test(report_test SOURCES report_test.cc DEPS temper_report)
