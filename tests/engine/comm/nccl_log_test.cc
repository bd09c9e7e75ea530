#include "engine/comm/nccl_log.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

namespace temper::engine {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

// The lines follow the format strings of NCCL 2.28's transports.
TEST(NcclLog, NamesTheTransportOfAConnection) {
  const std::string start = "host:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] ";
  EXPECT_EQ(TransportInLogLine(start + "[send] via NET/Socket/0\n"), "NET/Socket");
  EXPECT_EQ(TransportInLogLine(start + "[receive] via NET/IB/3/GDRDMA\n"), "NET/IB");
  EXPECT_EQ(TransportInLogLine(start + "via P2P/CUMEM/read\n"), "P2P");
  EXPECT_EQ(TransportInLogLine(start + "via SHM/direct/direct\n"), "SHM");
  EXPECT_EQ(TransportInLogLine("host:1:2 [0] NCCL INFO Using network Socket\n"), std::nullopt);
}

TEST(NcclLog, WarnsOfSocketsAndOfRdmaThroughHostMemory) {
  const auto warnings = [](const std::string& path) {
    NcclLog::Facts facts;
    facts.Add("host:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] [send] via " + path + "\n");
    return facts.Warnings();
  };
  EXPECT_THAT(warnings("NET/IB/3/GDRDMA"), IsEmpty());
  EXPECT_THAT(warnings("P2P/CUMEM"), IsEmpty());
  EXPECT_THAT(warnings("NET/IB/3"), ElementsAre(HasSubstr("GPUDirect RDMA is off")));
  EXPECT_THAT(warnings("NET/Socket/0"), ElementsAre(HasSubstr("plain sockets")));
}

TEST(NcclLog, OperatorsFileIsReadBeforeOurDefaultsAndAfterTheEnvironment) {
  const std::string path = ::testing::TempDir() + "nccl-" + std::to_string(getpid());
  WriteFile(path, "#NCCL_TEST_A=no\nNCCL_TEST_A==ib0\nNCCL_TEST_B=file\n");
  setenv("NCCL_CONF_FILE", path.c_str(), 1);
  setenv("NCCL_TEST_B", "environment", 1);
  LoadNcclSettings();
  fs::remove(path);
  EXPECT_STREQ(std::getenv("NCCL_TEST_A"), "=ib0");
  EXPECT_STREQ(std::getenv("NCCL_TEST_B"), "environment");
}

}  // namespace
}  // namespace temper::engine
