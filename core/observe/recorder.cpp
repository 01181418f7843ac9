#include "observe/recorder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <charconv>
#include <cstring>

namespace vrampool::core {
namespace {

// A row goes straight to the file while that is cheap, so that a crash loses nothing. A program that is too
// fast for that gets batches, and a crash loses the last one at most.
constexpr uint64_t kFirstWrites = 2000, kMicrosecondsPerWrite = 500;
constexpr size_t kLargestBatch = 64 * 1024;
constexpr std::chrono::milliseconds kLongestDelay{20};

void append_number(std::string& text, uint64_t number, int base = 10, size_t least_digits = 1) {
  char digits[20];
  size_t count = std::to_chars(digits, std::end(digits), number, base).ptr - digits;
  if (count < least_digits) text.append(least_digits - count, '0');
  text.append(digits, count);
}

// On one line, so that a row that is cut short can't swallow others.
void append_field(std::string& text, std::string_view field) {
  bool is_quoted = field.find_first_of(",\"") != field.npos;
  if (is_quoted) text += '"';
  for (char c : field) {
    if (c == '"') text += '"';
    text += static_cast<unsigned char>(c) < ' ' ? ' ' : c;
  }
  if (is_quoted) text += '"';
}

}  // namespace

Recorder::Recorder(std::string path, bool with_lines, bool lazily, const Owners& owners)
    : path_(std::move(path)), with_lines_(with_lines), owners_(owners) {
  if (lazily) return;
  std::lock_guard lock(mutex_);
  open();
  if (!error_) return;
  if (file_ >= 0) close(file_);
  if (error_ == EWOULDBLOCK)
    throw Taken(VRAMPOOL_INVALID_ARGUMENT, "another process is recording to " + path_);
  refuse("can't write the trace " + path_ + ": " + std::strerror(error_));
}

Recorder::~Recorder() { stop(); }

uint64_t Recorder::microseconds() const {
  return static_cast<uint64_t>((Clock::now() - began_) / std::chrono::microseconds(1));
}

void Recorder::open() {
  file_ = ::open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
  struct stat status{};
  if (file_ < 0 || fstat(file_, &status) != 0) {
    error_ = errno;
  } else if (S_ISREG(status.st_mode)) {
    bool is_taken = flock(file_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (is_taken || ftruncate(file_, 0) != 0) error_ = errno;
  }
  rows_ = "Thread,Time,Action,Pointer,Size,Stream,Library,Device,Kind,Line,Region\n";
  flush();
}

void Recorder::unless_failed(auto action) noexcept try {
  if (!error_) action();
} catch (const std::exception&) {
  error_ = ENOMEM;
}

void Recorder::add_row(Action action, const PoolEvent& event) noexcept {
  std::lock_guard lock(mutex_);
  uint64_t now = microseconds();
  unless_failed([&] {
    if (file_ < 0) open();
    format_row(action, event, now);
    if (action == Action::sleep) has_slept_ = true;
    if (action == Action::reserved) last_total_ = {event.kind, event.device, 0, event.size};
    bool is_rare = action == Action::failure || action == Action::reserved;  // and often a process's last
    if (!is_rare && rows_.size() < kLargestBatch && writes_ >= kFirstWrites + now / kMicrosecondsPerWrite)
      return keep_flushing();
    // A quiet spell saves up for one burst only.
    writes_ = std::max(writes_ + 1, now / kMicrosecondsPerWrite);
    flush();
  });
}

void Recorder::paged(const PoolEvent& event) noexcept {
  const Paging& more = event.paging;
  if (more.in > 0) add_row(Action::paged_in, {event.kind, event.device, 0, more.in});
  if (more.out > 0) add_row(Action::paged_out, {event.kind, event.device, 0, more.out});
  if (more.seconds <= 0) return;
  std::lock_guard lock(mutex_);
  unless_failed([&] {
    if (file_ < 0) open();
    unwritten_microseconds_[event.device] += more.seconds * 1e6;
    // Time alone can come with every kernel, so it is summed until the flusher's next turn.
    if (more.in > 0 || more.out > 0) add_paging_times();
    keep_flushing();
  });
}

void Recorder::add_paging_times() {
  for (auto& [device, unwritten] : unwritten_microseconds_) {
    auto whole = static_cast<size_t>(unwritten);
    unwritten -= static_cast<double>(whole);
    if (whole > 0) format_row(Action::paging_time, {Kind::device, device, 0, whole}, microseconds());
  }
}

void Recorder::keep_flushing() {
  if (flusher_.joinable()) return;
  flusher_ = std::thread([this] {
    std::unique_lock held(mutex_);
    while (!stopping_.wait_for(held, kLongestDelay, [&] { return is_stopped_; })) {
      unless_failed([&] { add_paging_times(), flush(); });
    }
  });
}

void Recorder::format_row(Action action, const PoolEvent& event, uint64_t now) {
  static constexpr std::string_view kActions[] = {",allocate,", ",free,",      ",allocate failure,",
                                                  ",sleep,",    ",wake,",      ",reserved,",
                                                  ",paged in,", ",paged out,", ",paging microseconds,"};
  static constexpr std::string_view kKinds[] = {",device,", ",pinned,", ",managed,"};
  thread_local const auto thread = static_cast<uint64_t>(syscall(SYS_gettid));
  bool is_of_block = action < Action::reserved;
  uint64_t seconds = now / 1'000'000;
  append_number(rows_, thread);
  append_number(rows_ += ',', seconds / 3600, 10, 2);
  append_number(rows_ += ':', seconds / 60 % 60, 10, 2);
  append_number(rows_ += ':', seconds % 60, 10, 2);
  append_number(rows_ += '.', now % 1'000'000, 10, 6);
  rows_ += kActions[static_cast<int>(action)];
  if (is_of_block) append_number(rows_ += "0x", event.start, 16);
  rows_ += ',';
  if (action == Action::allocate || action == Action::failure || !is_of_block)
    append_number(rows_, event.size);
  rows_ += ',';
  if (is_of_block && event.stream == 0) rows_ += "none";
  if (event.stream) append_number(rows_ += "0x", event.stream == kLegacyStream ? 0 : event.stream, 16);
  rows_ += ',';
  if (is_of_block) append_field(rows_, owners_.name(event.owner));
  append_number(rows_ += ',', event.kind == Kind::pinned ? 0 : static_cast<uint64_t>(event.device));
  rows_ += kKinds[static_cast<int>(event.kind)];
  if (with_lines_) append_field(rows_, event.line);
  append_field(rows_ += ',', regions::name(event.region));
  rows_ += '\n';
}

void Recorder::flush() {
  for (std::string_view rest = rows_; !rest.empty() && !error_;) {
    ssize_t written = write(file_, rest.data(), rest.size());
    if (written >= 0)
      rest.remove_prefix(static_cast<size_t>(written));
    else if (errno != EINTR)
      error_ = errno;
  }
  rows_.clear();
}

void Recorder::stop() {
  std::unique_lock lock(mutex_);
  if (std::exchange(is_stopped_, true)) return;
  unless_failed([&] {
    add_paging_times();
    // A sleeper writes no rows, so nothing else would say how long its last sleep went on.
    if (has_slept_) format_row(Action::reserved, last_total_, microseconds());
    flush();
  });
  if (file_ >= 0) flock(file_, LOCK_UN);  // a forked child may still have it open
  if (file_ >= 0 && close(file_) != 0 && !error_) error_ = errno;
  lock.unlock();
  stopping_.notify_all();
  if (flusher_.joinable()) flusher_.join();
}

bool Recorder::finish() {
  stop();
  if (error_)
    throw Error(VRAMPOOL_DRIVER_ERROR, "the trace " + path_ + " is cut short: " + std::strerror(error_));
  return file_ >= 0;
}

}  // namespace vrampool::core
