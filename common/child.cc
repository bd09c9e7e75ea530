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
#include "common/failure.h"

namespace temper {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kMaxLogLine = 4096;
constexpr size_t kMaxMessageMebibytes = 64;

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

}  // namespace

std::optional<fs::path> FindProgram(const std::string& program) {
  std::vector<std::string> folders = {""};
  if (program.find('/') == std::string::npos) folders = absl::StrSplit(GetEnv("PATH"), ':');
  for (const std::string& folder : folders) {
    fs::path path = fs::path(folder) / program;
    std::error_code ignored;
    if (access(path.c_str(), X_OK) == 0 && !fs::is_directory(path, ignored)) return path;
  }
  return std::nullopt;
}

absl::StatusOr<std::unique_ptr<Child>> Child::Start(const Command& command) {
  std::vector<std::string> arguments = command.argv;
  const std::optional<fs::path> program = FindProgram(arguments[0]);
  if (!program) {
    return Blame(absl::NotFoundError("cannot find the program " + arguments[0]),
                 v1::FAILURE_KIND_HOST);
  }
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

std::string Child::Stream::Take(size_t skip, size_t size, size_t skip_after) {
  std::string piece(rest().substr(skip, size));
  taken += skip + size + skip_after;
  return piece;
}

void Child::Stream::Read() {
  buffer.erase(0, std::exchange(taken, 0));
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
    if (child->channel_.rest().size() <= kMaxMessageMebibytes << 20) continue;
    child->overflowed_ = true;
    child->channel_ = {.fd = std::move(child->channel_.fd), .at_end = true};
    child->Signal(SIGKILL);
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
  const std::string_view rest = channel_.rest();
  uint32_t length = 0;
  if (rest.size() < sizeof length) return std::nullopt;
  rest.copy(reinterpret_cast<char*>(&length), sizeof length);
  if (rest.size() - sizeof length < length) return std::nullopt;
  return channel_.Take(sizeof length, length, 0);
}

std::optional<std::string> Child::NextLine() {
  const size_t end = channel_.rest().find('\n');
  if (end == std::string::npos) return std::nullopt;
  return channel_.Take(0, end, 1);
}

std::optional<std::string> Child::NextLogLine() {
  const std::string_view rest = log_.rest().substr(0, kMaxLogLine + 1);
  if (const size_t end = rest.find('\n'); end != std::string::npos) return log_.Take(0, end, 1);
  if (rest.size() > kMaxLogLine) {
    // Cut between words, so that a secret is never split before it is hidden.
    const size_t space = rest.rfind(' ');
    return space == std::string::npos ? log_.Take(0, kMaxLogLine, 0) : log_.Take(0, space, 1);
  }
  if (ended() && !rest.empty()) return log_.Take(0, rest.size(), 0);
  return std::nullopt;
}

std::optional<int> Child::exit_status() const {
  if (!wait_status_ || !WIFEXITED(*wait_status_)) return std::nullopt;
  return WEXITSTATUS(*wait_status_);
}

std::string Child::DescribeEnd() const {
  if (overflowed_)
    return absl::StrCat("sent a message of more than ", kMaxMessageMebibytes, " MiB");
  const int status = wait_status_.value_or(0);
  if (!WIFSIGNALED(status)) return absl::StrCat("exited with status ", WEXITSTATUS(status));
  const int number = WTERMSIG(status);
  return absl::StrCat("was killed by signal ", number, " (", strsignal(number), ")",
                      number == SIGKILL ? ", as happens when a host runs out of memory" : "");
}

}  // namespace temper
