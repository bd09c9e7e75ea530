#include "common/child.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <bit>
#include <csignal>
#include <cstring>

#include "absl/strings/str_split.h"

namespace temper {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kMaxLogLine = 4096;

std::vector<std::string> EnvironmentWith(const Environment& changes) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!changes.contains(text.substr(0, text.find('=')))) entries.push_back(text);
  }
  for (const auto& [name, value] : changes) {
    if (value) entries.push_back(absl::StrCat(name, "=", *value));
  }
  return entries;
}

std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1, nullptr);
  for (size_t i = 0; i < strings.size(); ++i) pointers[i] = strings[i].data();
  return pointers;
}

// Runs between fork and exec, where only async-signal-safe calls are allowed.
[[noreturn]] void Become(char** argv, char** envp, pid_t parent, int channel, int log,
                         bool channel_on_stdio) {
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  // Moved out of the way first, in case either has a number that the other is to get.
  channel = fcntl(channel, F_DUPFD_CLOEXEC, 10);
  log = fcntl(log, F_DUPFD_CLOEXEC, 10);
  dup2(channel_on_stdio ? channel : open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  dup2(channel_on_stdio ? channel : log, STDOUT_FILENO);
  dup2(log, STDERR_FILENO);
  if (!channel_on_stdio) dup2(channel, Child::kChannelFd);
  execve(argv[0], argv, envp);
  _exit(127);
}

std::string Take(std::string& buffer, size_t skip, size_t size, size_t skip_after) {
  std::string piece = buffer.substr(skip, size);
  buffer.erase(0, skip + size + skip_after);
  return piece;
}

}  // namespace

std::optional<fs::path> FindProgram(const std::string& program) {
  std::vector<std::string> folders = {""};
  if (program.find('/') == std::string::npos) folders = absl::StrSplit(GetEnv("PATH"), ':');
  for (const std::string& folder : folders) {
    fs::path path = fs::path(folder) / program;
    if (access(path.c_str(), X_OK) == 0 && !fs::is_directory(path)) return path;
  }
  return std::nullopt;
}

absl::StatusOr<std::unique_ptr<Child>> Child::Start(const Command& command) {
  std::vector<std::string> arguments = command.argv;
  const std::optional<fs::path> program = FindProgram(arguments[0]);
  if (!program) return absl::NotFoundError(absl::StrCat("cannot find the program ", arguments[0]));
  arguments[0] = *program;
  std::vector<std::string> variables = EnvironmentWith(command.environment);
  std::vector<char*> argv = Pointers(arguments);
  std::vector<char*> envp = Pointers(variables);

  std::unique_ptr<Child> child(new Child);
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return absl::ErrnoToStatus(errno, "cannot create a socket pair");
  }
  child->channel_.fd = Fd(ends[0]);
  const Fd channel(ends[1]);
  Fd log;
  if (!command.log_file.empty()) {
    log = Fd(open(command.log_file.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
    child->log_.at_end = true;
  } else if (pipe2(ends.data(), O_CLOEXEC) == 0) {
    child->log_.fd = Fd(ends[0]);
    log = Fd(ends[1]);
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
  }
  if (!log.valid()) return absl::ErrnoToStatus(errno, "cannot create a child's log");
  fcntl(child->channel_.fd.get(), F_SETFL, O_NONBLOCK);

  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) return absl::ErrnoToStatus(errno, "cannot start a process");
  if (pid == 0) {
    Become(argv.data(), envp.data(), parent, channel.get(), log.get(), command.channel_on_stdio);
  }
  setpgid(pid, pid);  // The child does so too, but perhaps not before our first Signal.
  child->pid_ = pid;
  return child;
}

Child::~Child() {
  if (pid_ < 0 || ended()) return;
  Signal(SIGKILL);
  waitpid(pid_, nullptr, 0);
}

void Child::Stream::Read() {
  std::array<char, 65536> bytes;
  // Bounded, so that a child that never stops writing cannot hold up its owner.
  for (int round = 0; round < 16 && !at_end; ++round) {
    const ssize_t got = read(fd.get(), bytes.data(), bytes.size());
    if (got < 0 && errno == EAGAIN) return;
    if (got > 0) buffer.append(bytes.data(), got);
    at_end = got <= 0;
  }
}

void Child::Reap() {
  siginfo_t info{};
  if (waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid == 0) return;
  // While it is a zombie, the group's id cannot have passed to anyone else.
  Signal(SIGKILL);
  int status = 0;
  waitpid(pid_, &status, 0);
  wait_status_ = status;
}

void Child::Poll(const std::vector<Child*>& children) {
  std::vector<pollfd> fds;
  int timeout_ms = 100;
  for (const Child* child : children) {
    if (child->ended()) continue;
    if (child->channel_.at_end) timeout_ms = 10;  // It is about to exit.
    for (const Stream* stream : {&child->channel_, &child->log_}) {
      if (!stream->at_end) fds.push_back({.fd = stream->fd.get(), .events = POLLIN});
    }
  }
  poll(fds.data(), fds.size(), timeout_ms);
  for (Child* child : children) {
    if (child->ended()) continue;
    child->Reap();
    child->channel_.Read();
    child->log_.Read();
  }
}

void Child::Send(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t sent = send(channel_.fd.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent >= 0) {
      bytes.remove_prefix(sent);
      continue;
    }
    pollfd writable{.fd = channel_.fd.get(), .events = POLLOUT};
    if (errno != EAGAIN || poll(&writable, 1, 60'000) == 0) return Signal(SIGKILL);
  }
}

void Child::SendFrame(std::string_view message) {
  const auto length = std::bit_cast<std::array<char, 4>>(static_cast<uint32_t>(message.size()));
  Send(absl::StrCat(std::string_view(length.data(), length.size()), message));
}

void Child::CloseInput() { shutdown(channel_.fd.get(), SHUT_WR); }

void Child::Signal(int number) {
  if (!ended()) kill(-pid_, number);
}

std::optional<std::string> Child::NextFrame() {
  uint32_t length = 0;
  if (channel_.buffer.size() < sizeof length) return std::nullopt;
  std::memcpy(&length, channel_.buffer.data(), sizeof length);
  if (channel_.buffer.size() - sizeof length < length) return std::nullopt;
  return Take(channel_.buffer, sizeof length, length, 0);
}

std::optional<std::string> Child::NextLine() {
  const size_t end = channel_.buffer.find('\n');
  if (end == std::string::npos) return std::nullopt;
  return Take(channel_.buffer, 0, end, 1);
}

std::optional<std::string> Child::NextLogLine() {
  std::string& buffer = log_.buffer;
  const size_t end = buffer.find('\n');
  if (end <= kMaxLogLine) return Take(buffer, 0, end, 1);
  if (buffer.size() > kMaxLogLine) {
    // Cut between words, so that a secret is never split before it is hidden.
    const size_t space = buffer.rfind(' ', kMaxLogLine);
    return space == std::string::npos ? Take(buffer, 0, kMaxLogLine, 0) : Take(buffer, 0, space, 1);
  }
  if (ended() && !buffer.empty()) return std::exchange(buffer, "");
  return std::nullopt;
}

std::string Child::DescribeEnd() const {
  const int status = wait_status_.value_or(0);
  if (!WIFSIGNALED(status)) return absl::StrCat("exited with status ", WEXITSTATUS(status));
  const int number = WTERMSIG(status);
  return absl::StrCat("was killed by signal ", number, " (", strsignal(number), ")",
                      number == SIGKILL ? ", as happens when a host runs out of memory" : "");
}

}  // namespace temper
