#include "src/job/process.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <deque>
#include <fstream>
#include <thread>

#include "src/job/shared_errors.h"

namespace lockstep {

void sleep_seconds(double seconds) {
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
}

std::string environment(const char* name, const std::string& fallback) {
  const char* value = std::getenv(name);
  return value == nullptr || *value == '\0' ? fallback : value;
}

Process::Process(const Words& words, Streams streams) {
  const bool is_input = streams == Streams::kPipeInput;
  std::array<int, 2> ends{};
  // Writing to a socket whose reader has gone need not raise SIGPIPE.
  if ((is_input ? socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data())
                : pipe2(ends.data(), O_CLOEXEC)) != 0)
    fail("cannot make a pipe: {}.", last_system_error());
  pipe_ = std::make_unique<io::Descriptor>(ends[0]);
  const io::Descriptor theirs(ends[1]);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (stream == STDOUT_FILENO && streams == Streams::kPipeErrors) continue;
    if ((stream == STDIN_FILENO) == is_input) {
      posix_spawn_file_actions_adddup2(&actions, theirs.get(), stream);
    } else {
      posix_spawn_file_actions_addopen(&actions, stream, "/dev/null", O_RDWR, 0);
    }
  }
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  // Slurm may know a job's processes by their group.
  if (environment("SLURM_JOB_ID").empty())
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
  Words copy = words;
  std::vector<char*> arguments;
  for (std::string& word : copy) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  errno = posix_spawnp(&id_, arguments[0], &actions, &attributes, arguments.data(), environ);
  if (errno != 0) {
    print_error(fmt::format("cannot start {}: {}.", words.front(), last_system_error()));
    id_ = -1;
    status_ = 127;
  }
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
}

Process::~Process() { end(); }

std::optional<int> Process::status() {
  int raw = 0;
  if (!status_ && waitpid(id_, &raw, WNOHANG) == id_)
    status_ = WIFEXITED(raw) ? WEXITSTATUS(raw) : 128 + WTERMSIG(raw);
  return status_;
}

std::optional<std::string> Process::read(double seconds) const {
  pollfd watched{pipe_->get(), POLLIN, 0};
  if (poll(&watched, 1, static_cast<int>(1000 * seconds)) <= 0) return "";
  std::string text(size_t{1} << 16, '\0');
  const ssize_t length = ::read(pipe_->get(), text.data(), text.size());
  if (length <= 0) return {};
  text.resize(length);
  return text;
}

void Process::write(std::string_view text) const {
  send(pipe_->get(), text.data(), text.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
}

void Process::end() {
  for (const int signal : {SIGTERM, SIGKILL}) {
    if (!status()) kill(id_, signal);
    for (int polls = 0; polls < 300 && !status(); ++polls) sleep_seconds(0.01);
  }
}

Process::Children Process::children() const {
  Children found;
  std::error_code ignored;
  for (const auto& thread :
       std::filesystem::directory_iterator(fmt::format("/proc/{}/task", id_), ignored)) {
    std::ifstream list(thread.path() / "children");
    for (std::string child; list >> child;) {
      const std::string stat = io::start_of("/proc/" + child + "/stat", 100);
      ++(stat.empty() || stat.find(") Z ") != std::string::npos ? found.dead : found.live);
    }
  }
  return found;
}

std::vector<Answer> ask_all(const std::vector<Words>& commands, double seconds) {
  constexpr double kPollSeconds = 0.02;
  std::deque<Process> processes;
  for (const Words& words : commands) processes.emplace_back(words, Process::Streams::kPipeAll);
  std::vector<Answer> answers(commands.size(), {-1});
  // It counts polls, so that time for which it was suspended is left out.
  for (int polls = 0;
       polls * kPollSeconds < seconds && std::ranges::count(answers, -1, &Answer::status) > 0;
       ++polls) {
    sleep_seconds(kPollSeconds);
    for (size_t i = 0; i < answers.size(); ++i) {
      answers[i].status = processes[i].status().value_or(-1);
      answers[i].text += processes[i].read(0).value_or("");
    }
  }
  for (Process& process : processes) {  // All at once, rather than one by one as they go.
    if (!process.status()) kill(process.id(), SIGKILL);
  }
  return answers;
}

}  // namespace lockstep
