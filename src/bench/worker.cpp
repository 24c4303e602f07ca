#include "bench/worker.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>
#if defined(__linux__)
#include <sys/prctl.h>
#endif

#include <chrono>
#include <csignal>
#include <cstring>
#include <thread>

namespace tilewright::bench {
namespace {

using Clock = std::chrono::steady_clock;

volatile std::sig_atomic_t caught = 0;

/// A message is one line. If the other end has gone, the next read tells.
void send_line(int socket, const Json& message) {
  const std::string line = dump(message) + "\n";
  for (std::string_view rest = line; !rest.empty();) {
    const ssize_t count = ::write(socket, rest.data(), rest.size());
    if (count < 0 && errno != EINTR) return;
    rest.remove_prefix(std::max<ssize_t>(count, 0));
  }
}

/// Nothing if the other end has gone. `idle` is called while nothing comes.
std::optional<Json> receive_line(int socket, const std::function<void()>& idle) {
  std::string line;
  while (!line.ends_with('\n')) {
    pollfd wanted{socket, POLLIN, 0};
    if (::poll(&wanted, 1, 100) <= 0) {
      idle();
      continue;
    }
    std::array<char, 4096> chunk{};
    const ssize_t count = ::read(socket, chunk.data(), chunk.size());
    if (count == 0 || (count < 0 && errno != EINTR)) return std::nullopt;
    line.append(chunk.data(), std::max<ssize_t>(count, 0));
  }
  return Json::parse(line, nullptr, false);
}

[[noreturn]] void serve(int socket, [[maybe_unused]] pid_t parent,
                        const std::function<Worker::Service()>& start) {
  // In a group of its own it gets no Ctrl-C, and is killed together with any compiler that it runs.
  ::setpgid(0, 0);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) std::signal(signal, SIG_DFL);
#if defined(__linux__)
  if (::prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || ::getppid() != parent) ::_exit(1);
#endif
  Worker::Service service;
  while (const std::optional<Json> request = receive_line(socket, [] {})) {
    try {
      if (!service) service = start();
      send_line(socket, {{"answer", service(*request)}});
    } catch (const std::exception& error) {
      send_line(socket, {{"failure", message_of(error)}});
    }
  }
  ::_exit(0);
}

}  // namespace

void catch_signals() {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    // One that `nohup` or the shell has turned off stays off.
    if (std::signal(signal, [](int number) { caught = number; }) == SIG_IGN)
      std::signal(signal, SIG_IGN);
  }
  for (const int signal : {SIGPIPE, SIGXFSZ}) std::signal(signal, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);
}

int caught_signal() { return caught; }

Worker::Worker(const std::function<Service()>& start) {
  std::array<int, 2> ends{-1, -1};
  const pid_t parent = ::getpid();
  std::fflush(nullptr);
  process_ = ::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0 ? ::fork() : -1;
  if (process_ < 0)
    fail(format("cannot start a worker: {}", std::generic_category().message(errno)));
  socket_ = ends[process_ == 0 ? 1 : 0];
  ::close(ends[process_ == 0 ? 0 : 1]);
  ::fcntl(socket_, F_SETFD, FD_CLOEXEC);
  if (process_ == 0) serve(socket_, parent, start);
}

Worker::~Worker() {
  stop();
  ::close(socket_);
}

int Worker::stop() {
  const pid_t process = std::exchange(process_, 0);
  if (process == 0) return 0;
  ::kill(-process, SIGKILL);
  ::kill(process, SIGKILL);
  // One that is stuck in the driver may never end.
  int status = 0;
  const auto end = Clock::now() + std::chrono::seconds(10);
  while (::waitpid(process, &status, WNOHANG) == 0 && Clock::now() < end)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return status;
}

Json Worker::ask(const Json& request, double timeout_seconds) {
  send_line(socket_, request);
  const std::optional<Json> reply = receive_line(socket_, [&, start = Clock::now()] {
    if (caught != 0) throw Refusal{"interrupted", "the run was interrupted"};
    if (std::chrono::duration<double>(Clock::now() - start).count() > timeout_seconds)
      throw Refusal{"timeout", format("the worker gave no answer in {} s", timeout_seconds)};
  });
  if (reply && reply->contains("answer")) return (*reply)["answer"];
  if (reply && reply->contains("failure")) throw Refusal{"failed", text_of((*reply)["failure"])};
  const int status = stop();
  throw Refusal{"crashed",
                WIFSIGNALED(status)
                    // NOLINTNEXTLINE(concurrency-mt-unsafe): this process has one thread
                    ? format("the worker was ended by a signal: {}", ::strsignal(WTERMSIG(status)))
                    : format("the worker exited with status {}", WEXITSTATUS(status))};
}

}  // namespace tilewright::bench
