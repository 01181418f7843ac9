// What a process under `vrampool run` reports as it ends.

#include <fcntl.h>
#include <unistd.h>

#include <cmath>

#include "intercept/watch.hpp"
#include "process/process.hpp"

namespace vrampool::core::watch {
namespace {

using Peaks = std::vector<std::pair<std::string, size_t>>;

std::string as_cell(std::string text) {
  std::ranges::replace_if(text, [](char letter) { return letter == '\t' || letter == '\n'; }, ' ');
  return text;
}

std::string largest_first(Peaks peaks) {
  std::ranges::stable_sort(peaks, std::greater(), &Peaks::value_type::second);
  std::string text;
  for (const auto& [name, bytes] : peaks)
    text += (text.empty() ? "" : ", ") + name + " " + format_size(bytes);
  return as_cell(text);
}

std::string paging_cells(const Paging& paging) {
  if (paging.in == 0 && paging.out == 0 && paging.seconds == 0) return "";
  // Not printf, whose decimal point follows the program's locale.
  long long milliseconds = std::llround(paging.seconds * 1000);
  return "\t" + format_size(paging.in) + "\t" + format_size(paging.out) + "\t" +
         std::to_string(milliseconds / 1000) + "." + std::to_string(1000 + milliseconds % 1000).substr(1) +
         " s";
}

std::string line_for(const std::string& who, Kind kind, int device) {
  static const Ledger unused;
  Pool* pool = process.existing_pool(kind, device);
  const Ledger& ledger = pool ? pool->unlocked_ledger() : unused;
  Peaks inside, beside;
  for (size_t owner = 0; owner < process.owners.count(); ++owner)
    if (const Usage& usage = ledger.by_owner[owner]; usage.blocks_ever > 0)
      inside.emplace_back(process.owners.name(static_cast<Owner>(owner)), usage.peak_ever());
  for (const Outside& other : outside(kind, device)) beside.emplace_back(other.name, other.peak);
  if (ledger.peak_reserved_ever() == 0 && inside.empty() && beside.empty()) return "";
  std::string where = kind == Kind::pinned
                          ? "pinned"
                          : (kind == Kind::device ? "device " : "managed ") + std::to_string(device);
  return who + "\t" + where + "\t" + format_size(ledger.peak_reserved_ever()) + "\t" +
         format_size(ledger.peak_in_use_ever()) + "\t" + largest_first(inside) + "\t" +
         largest_first(beside) + paging_cells(ledger.paging) + "\n";
}

}  // namespace

void append_usage(const std::string& path, const std::string& program) {
  const char* rank = std::getenv("RANK");
  std::string who =
      as_cell(std::to_string(getpid()) + " " + program + (rank ? " (rank " + std::string(rank) + ")" : ""));
  std::string lines;
  for (Kind kind : {Kind::device, Kind::pinned, Kind::managed})
    for (int device = 0; device < (kind == Kind::pinned ? 1 : Process::kMostDevices); ++device)
      lines += line_for(who, kind, device);
  // Never created here, or a process that outlives the first would leave it behind.
  int file = open(path.c_str(), O_WRONLY | O_APPEND | O_NOFOLLOW | O_CLOEXEC);
  if (file < 0) return;
  // One write, so that processes that end together can't mix their lines.
  [[maybe_unused]] ssize_t written = write(file, lines.data(), lines.size());
  close(file);
}

}  // namespace vrampool::core::watch
