#include "neighbours/listener.hpp"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <thread>

#include "base/parallel.hpp"

namespace vrampool::core {
namespace {

using namespace std::chrono_literals;

// The program's descriptors are not ours to use up.
constexpr size_t kMostCallers = 32;
constexpr auto kTimeToSpeak = 5s, kStall = 10s, kWaitAtExit = 30s;
constexpr Milliseconds kPulse(100), kBetweenLooksAtDoor(30'000);

}  // namespace

Listener::Listener(Folder folder, Answers& answers)
    : folder_(std::move(folder)), answers_(answers), pid_(getpid()) {
  std::tie(socket_, name_) = folder_.listen();
}

void Listener::start(Folder folder, Answers& answers) {
  static Listener* listener;
  std::unique_ptr<Listener> made(new Listener(std::move(folder), answers));
  SignalsBlocked blocked;
  std::thread(&Listener::run, made.get()).detach();
  listener = made.release();
  // After the driver's own handlers, so it runs before them.
  std::atexit([] { listener->close_at_exit(); });
}

// The worker must not be inside the driver when that unloads.
void Listener::close_at_exit() {
  if (getpid() != pid_) return;
  is_exiting_ = true;
  (void(std::lock_guard(door_mutex_)), folder_.remove(name_));
  for (auto until = Clock::now() + kWaitAtExit; is_working_ && Clock::now() < until;)
    std::this_thread::sleep_for(1ms);
}

void Listener::run() {
  pthread_setname_np(pthread_self(), "vrampool-answer");
  for (;;) {
    try {
      if (!wait_and_answer()) return;
    } catch (const std::exception&) {  // such as too many open files, which may pass
      std::this_thread::sleep_for(kPulse);
    }
  }
}

// False if the program has closed our descriptors.
bool Listener::wait_and_answer() {
  std::vector<pollfd> watched{{socket_, POLLIN, 0}, {job_has_ended_, POLLIN, 0}};
  for (const Caller& caller : callers_) watched.push_back({caller.socket, POLLIN | POLLRDHUP, 0});
  bool is_at_rest = callers_.empty() && !job_;
  int events = poll(watched.data(), watched.size(),
                    static_cast<int>((is_at_rest ? kBetweenLooksAtDoor : kPulse).count()));
  if (!socket_.is_intact() || !job_has_ended_.is_intact()) return false;
  if (is_at_rest && events == 0 && !folder_.has(name_)) return listen_again(), true;

  if (watched[1].revents) job_has_ended_.silence();
  if (job_ && !is_working_) end_job();
  if (uint64_t progress = Answers::progress(); job_ && std::exchange(job_->progress, progress) != progress)
    job_->last_progress = Clock::now();
  auto news = watched.begin() + 2;
  for (auto caller = callers_.begin(); caller != callers_.end(); ++news)
    caller = attend(*caller, news->revents) ? std::next(caller) : callers_.erase(caller);
  if (!job_) start_job();
  if (watched[0].revents) admit();
  return true;
}

// Something has cleaned /tmp.
void Listener::listen_again() {
  std::lock_guard lock(door_mutex_);
  if (std::optional<Folder> folder = is_exiting_ ? std::nullopt : Folder::open(true)) {
    std::tie(socket_, name_) = folder->listen();
    folder_ = std::move(*folder);
  }
}

void Listener::admit() {
  int number = accept4(socket_, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
  if (number < 0 && (errno == EAGAIN || errno == ECONNABORTED)) return;
  Descriptor socket(checked(number, "accept"));
  if (!own_user_behind(socket)) return;
  if (callers_.size() == kMostCallers) {
    auto mute = std::ranges::find_if(callers_, [](const Caller& caller) { return !caller.request; });
    if (mute == callers_.end()) return;
    callers_.erase(mute);
  }
  callers_.push_back({std::move(socket)});
}

// False once it is done with.
bool Listener::attend(Caller& caller, short events) try {
  // One that has given up, as while this process was stopped, must not be obeyed now.
  if (caller.socket < 0 || (events & ~POLLIN) || (events && caller.request) || is_exiting_) return false;
  auto refuse_as = [&](const char* cause) { return say(caller.socket, Say::refused, cause), false; };
  if (!caller.request) {
    std::optional<Message> request = events ? receive_message(caller.socket, kNoTime) : std::nullopt;
    if (!request) return Clock::now() - caller.since < kTimeToSpeak;
    if (request->number >> 32 != kProtocolName) return false;
    if (request->number != kProtocol) return refuse_as("it runs another version of vrampool");
    if (say_of(*request) > Say::end_hold || !request->words.empty() || !request->descriptors.empty() ||
        request->text.size() >= Message::kMostText)
      return false;
    if (say_of(*request) == Say::tell) {
      using Doing = Answers::Doing;
      Doing doing = !job_                                      ? Doing::nothing
                    : is_stuck() || job_->request == Say::wake ? Doing::other
                                                               : Doing::giving;
      return say_status(caller.socket, answers_.tell(doing)), false;
    }
    // Whatever the worker is waiting for, these must get through.
    if (say_of(*request) == Say::resume || say_of(*request) == Say::end_hold)
      return answers_.let_go(say_of(*request)), say(caller.socket, Say::done), false;
    caller.request = std::move(request);
  }
  if (is_stuck()) return refuse_as("it has made no progress for 10 s");
  if (Clock::now() - caller.since >= kPulse) {
    say(caller.socket, Say::working);
    caller.since = Clock::now();
  }
  return true;
} catch (const Error&) {
  return false;
}

bool Listener::is_stuck() const { return job_ && Clock::now() - job_->last_progress > kStall; }

void Listener::start_job() {
  auto next = std::ranges::find_if(callers_, [](const Caller& caller) { return caller.request.has_value(); });
  if (next == callers_.end()) return;
  job_ = {say_of(*next->request), next->request->text};
  next->is_being_served = is_working_ = true;
  try {
    std::thread(&Listener::work, this).detach();
  } catch (const std::system_error&) {
    is_working_ = false;
  }
}

void Listener::work() {
  try {
    if (is_exiting_) refuse("it is exiting");
    job_->words = answers_.carry_out(job_->request, job_->card);
    job_->answer = Say::done;
  } catch (const std::exception& error) {
    job_->words = error.what();
    job_->answer = dynamic_cast<const Busy*>(&error) ? Say::busy : Say::refused;
  }
  is_working_ = false;
  if (job_has_ended_.is_intact()) job_has_ended_.ring();
}

void Listener::end_job() {
  Job job = *std::exchange(job_, std::nullopt);
  auto served = std::ranges::find_if(callers_, &Caller::is_being_served);
  if (served == callers_.end()) return;
  Descriptor socket = std::exchange(served->socket, {});
  ignoring_failure([&] { say(socket, job.answer, job.words); });  // it may have gone
}

}  // namespace vrampool::core
