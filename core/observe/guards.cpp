#include "observe/guards.hpp"

#include <cstdio>
#include <cstring>

namespace vrampool::core {
namespace {

// All ones is a NaN in every float type, and -1 in integers.
constexpr uint8_t kNew = 0xFF, kFreed = 0xDD, kGuard = 0xA5;

thread_local std::string last_report;

size_t tail_of(const Origin& block) { return round_up(block.size, kAlignment) - block.size + Guards::kWidth; }

}  // namespace

std::string Guards::take_report() { return std::exchange(last_report, {}); }

void Guards::arm(Origin block, StreamRef stream) {
  bool is_ordered = block.kind == Kind::device && stream.is_named();
  Stream on = is_ordered ? stream.handle : own_stream();
  fill(block.kind, block.start - kWidth, kWidth, kGuard, on);
  fill(block.kind, block.start, block.size, kNew, on);
  fill(block.kind, block.start + block.size, tail_of(block), kGuard, on);
  // Also where the stream would order it: the poison must never land on what another stream writes next.
  driver_.synchronize(on);
  std::lock_guard lock(mutex_);
  armed_[block.start] = std::move(block);
}

void Guards::forget(Address start) {
  std::lock_guard lock(mutex_);
  armed_.erase(start);
}

void Guards::check(Address start, bool poison) {
  std::unique_lock lock(mutex_);
  auto entry = armed_.extract(start);
  lock.unlock();
  if (!entry || !await_queued_work(driver_, captures_)) return;

  const Origin& block = entry.mapped();
  std::optional<std::pair<ptrdiff_t, ptrdiff_t>> damage;
  for (auto [offset, size] : {std::pair(-static_cast<ptrdiff_t>(kWidth), kWidth),
                              std::pair(static_cast<ptrdiff_t>(block.size), tail_of(block))})
    for (uint8_t byte : read(block.kind, start + offset, size)) {
      if (byte != kGuard) damage = {damage ? damage->first : offset, offset};
      ++offset;
    }
  if (damage) report(block, damage->first, damage->second);
  if (!poison) return;
  fill(block.kind, start, block.size, kFreed, own_stream());
  driver_.synchronize(own_stream());
}

void Guards::report(const Origin& block, ptrdiff_t first, ptrdiff_t last) {
  std::string bytes = first == last
                          ? "byte " + std::to_string(first) + " was"
                          : "bytes " + std::to_string(first) + " to " + std::to_string(last) + " were";
  last_report = "overrun: " + bytes + " written, outside the block of " + std::to_string(block.size) +
                " bytes at " + format_address(block.start) + ", which " + owners_.name(block.owner) +
                " made " + (block.line.empty() ? "outside Python" : "at " + block.line);
  std::ranges::replace_if(last_report, [](unsigned char c) { return c < ' '; }, ' ');
  std::fprintf(stderr, "vrampool: %s\n", last_report.c_str());
}

Stream Guards::own_stream() {
  std::lock_guard lock(mutex_);
  return stream_ ? stream_ : stream_ = driver_.create_stream();
}

void Guards::fill(Kind kind, Address start, size_t size, uint8_t value, Stream stream) {
  if (kind == Kind::pinned)
    std::memset(reinterpret_cast<void*>(start), value, size);
  else
    driver_.fill(start, size, value, stream);
}

std::vector<uint8_t> Guards::read(Kind kind, Address start, size_t size) {
  std::vector<uint8_t> bytes(size);
  if (kind == Kind::pinned) {
    std::memcpy(bytes.data(), reinterpret_cast<void*>(start), size);
  } else {
    driver_.copy(reinterpret_cast<Address>(bytes.data()), start, size, own_stream());
    driver_.synchronize(own_stream());
  }
  return bytes;
}

}  // namespace vrampool::core
