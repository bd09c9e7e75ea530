#ifndef TEMPER_COMMON_CHILD_H_
#define TEMPER_COMMON_CHILD_H_

#include <sys/types.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/system.h"

namespace temper {

// Changes to the environment that a child inherits. nullopt removes a variable.
using Environment = std::map<std::string, std::optional<std::string>>;

// A child process, with a socket to it and its log. It has a process group of its own, so a
// terminal's Ctrl-C does not reach it. It is killed when this object is destroyed, and when the
// thread that started it ends or is killed. Not thread-safe.
class Child {
 public:
  static constexpr int kChannelFd = 3;

  struct Command {
    std::vector<std::string> argv;
    Environment environment;
    // The socket is its stdin and stdout. Otherwise it is kChannelFd, and stdout joins the log.
    bool channel_on_stdio = false;
    // If set, the log goes to this file and not to NextLogLine.
    fs::path log_file;
  };

  static absl::StatusOr<std::unique_ptr<Child>> Start(const Command& command);
  ~Child();

  // Waits up to a tenth of a second for any of them to write or end, and takes what they wrote.
  // Kills one that sends a message of more than 64 MiB.
  static void Poll(const std::vector<Child*>& children);

  // A child that has gone receives nothing, and Poll finds that out.
  void Send(std::string_view bytes);
  // Sends the message after its length, a little-endian uint32.
  void SendFrame(std::string_view message);
  void CloseInput();
  // Signals its whole process group.
  void Signal(int number);

  // Each returns the next whole piece that Poll has taken, if there is one.
  std::optional<std::string> NextFrame();
  std::optional<std::string> NextLine();
  std::optional<std::string> NextLogLine();

  // Once true, everything it wrote has been taken.
  bool ended() const { return wait_status_.has_value(); }
  // nullopt while it runs, or if a signal ended it.
  std::optional<int> exit_status() const;
  // Such as "was killed by signal 9 (Killed)".
  std::string DescribeEnd() const;

 private:
  struct Stream {
    Fd fd;
    std::string buffer;
    // How much of `buffer` has been handed out.
    size_t taken = 0;
    bool at_end = false;

    void Read();
    std::string_view rest() const { return std::string_view(buffer).substr(taken); }
    std::string Take(size_t skip, size_t size, size_t skip_after);
  };

  Child() = default;
  void Reap();

  pid_t pid_ = -1;
  Stream channel_;
  Stream log_;
  bool overflowed_ = false;
  std::optional<int> wait_status_;
};

// The program itself if it has a "/", else its first match on PATH.
std::optional<fs::path> FindProgram(const std::string& program);

}  // namespace temper

#endif  // TEMPER_COMMON_CHILD_H_
