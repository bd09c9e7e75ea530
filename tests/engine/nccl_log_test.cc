#include "engine/comm/nccl_log.h"

#include <gtest/gtest.h>

namespace temper::engine {
namespace {

// The lines follow the format strings of NCCL 2.28's transports.
TEST(NcclLog, NamesTheTransportOfAConnection) {
  const std::string start = "host:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] ";
  EXPECT_EQ(TransportInLogLine(start + "[send] via NET/Socket/0\n"), "NET/Socket");
  EXPECT_EQ(TransportInLogLine(start + "[receive] via NET/IB/3/GDRDMA\n"), "NET/IB");
  EXPECT_EQ(TransportInLogLine(start + "via P2P/CUMEM/read\n"), "P2P");
  EXPECT_EQ(TransportInLogLine(start + "via SHM/direct/direct\n"), "SHM");
  EXPECT_EQ(TransportInLogLine("host:1:2 [0] NCCL INFO Using network Socket\n"), std::nullopt);
}

}  // namespace
}  // namespace temper::engine
