#include "common/system.h"

#include "common/child.h"
#include "common/host_memory.h"
#include "common/transfer.h"
#include "gmock/gmock.h"
#include "tests/common/folder.h"

namespace temper {
namespace {

using SystemTest = FolderTest;

TEST_F(SystemTest, PathIsUnderAFolderOnlyIfItsLinksStayThere) {
  const fs::path team = dir_ / "team";
  fs::create_directories(team / "data");
  fs::create_directory(dir_ / "team2");
  fs::create_directory_symlink(dir_ / "team2", team / "away");
  fs::create_directory_symlink("data", team / "near");
  fs::create_symlink(dir_ / "not-yet", team / "dangling");
  for (const char* path : {"data", "new/file", "near/file", "data/../new", "away/../team/data"}) {
    EXPECT_TRUE(IsUnder(team / path, {team})) << path;
  }
  for (const char* path : {"..", "../team2", "away/file", "away/..", "new/../away", "dangling"}) {
    EXPECT_FALSE(IsUnder(team / path, {team})) << path;
  }
}

TEST_F(SystemTest, OnlyLoopbackAndSocketsAreLocal) {
  for (const char* address : {"127.0.0.1:1", "127.9.9.9:1", "[::1]:1", "LocalHost:1", "unix:/s"}) {
    EXPECT_TRUE(IsLocalAddress(address)) << address;
  }
  for (const char* address : {"0.0.0.0:1", "[::]:1", ":1", "7470", "127.0.0.1.example:1"}) {
    EXPECT_FALSE(IsLocalAddress(address)) << address;
  }
}

TEST_F(SystemTest, ReceivedFolderAppearsWholeOrNotAtAll) {
  {
    FolderReceiver abandoned(dir_);
    ASSERT_TRUE(abandoned.Add("a/b", "x").ok());
    for (const char* path : {"", "../c", "/c", "a/../../c"}) {
      EXPECT_TRUE(absl::IsInvalidArgument(abandoned.Add(path, "x"))) << path;
    }
  }
  EXPECT_TRUE(fs::is_empty(dir_));

  FolderReceiver receiver(dir_);
  ASSERT_TRUE(receiver.Add("a/b", "one ").ok());
  ASSERT_TRUE(receiver.Add("a/b", "two").ok());
  ASSERT_TRUE(receiver.Publish(dir_ / "whole").ok());
  EXPECT_EQ(*ReadFile(dir_ / "whole/a/b"), "one two");
}

TEST_F(SystemTest, ChildsLastWordsAndEndAreKept) {
  const auto child = *Child::Start({.argv = {"sh", "-c", "printf \"$WORDS\" >&2; exit 3"},
                                    .environment = {{"WORDS", "one\\nunfinished"}}});
  while (!child->ended()) Child::Poll({child.get()});
  EXPECT_EQ(child->NextLogLine(), "one");
  EXPECT_EQ(child->NextLogLine(), "unfinished");
  EXPECT_EQ(child->DescribeEnd(), "exited with status 3");
}

TEST_F(SystemTest, ChildThatNeverEndsItsMessageIsKilled) {
  const auto child = *Child::Start({.argv = {"cat", "/dev/zero"}, .channel_on_stdio = true});
  while (!child->ended()) Child::Poll({child.get()});
  EXPECT_EQ(child->DescribeEnd(), "sent a message of more than 64 MiB");
}

TEST_F(SystemTest, HostMemoryIsTheLeastOfTheHostsAndEachCgroupsAbove) {
  const auto write = [&](const std::string& name, std::string_view text) {
    fs::create_directories((dir_ / name).parent_path());
    ASSERT_TRUE(WriteFile(dir_ / name, text).ok());
  };
  write("proc/meminfo", "MemTotal:       1000 kB\nMemFree: 1 kB\n");
  write("proc/self/cgroup", "0::/slurm/job_7/step_0\n");
  write("sys/fs/cgroup/slurm/job_7/step_0/memory.max", "max\n");
  EXPECT_EQ(HostMemoryBytes(dir_), 1'024'000);
  write("sys/fs/cgroup/slurm/job_7/memory.max", "500000\n");
  EXPECT_EQ(HostMemoryBytes(dir_), 500'000);

  // Version 1, in a container that has only its own cgroup mounted.
  write("proc/self/cgroup", "5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  EXPECT_EQ(HostMemoryBytes(dir_), 1'024'000);
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "300000\n");
  EXPECT_EQ(HostMemoryBytes(dir_), 300'000);
}

}  // namespace
}  // namespace temper
