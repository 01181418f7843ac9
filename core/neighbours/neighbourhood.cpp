#include "neighbours/neighbourhood.hpp"

#include "neighbours/card_appeal.hpp"
#include "neighbours/listener.hpp"

namespace vrampool::core {
namespace {

// There is no lock, so a fork may come at any moment. A child that can use the GPU had no pools to inherit.
Answers& answers = *new Answers;
std::atomic<bool> has_joined = false, is_listening = false;

void note_new_pool(Pool& pool) noexcept try {
  if (answers.shares && pool.setting().kind == Kind::device)
    pool.with_ledger(
        [](Ledger& ledger) { ledger.recent_peak.start(std::min(ledger.peak_in_use, ledger.reserved)); });
  if (pool.setting().kind == Kind::device) process.residency.gate.note_work();
  if (!has_joined || is_listening.exchange(true)) return;
  if (std::optional<Folder> folder = Folder::open(true)) Listener::start(std::move(*folder), answers);
} catch (const std::exception&) {
  // The program runs alone. install() and `vrampool doctor` say why, where they can tell.
}

[[gnu::constructor]] void offer_to_process() {
  Process::tell_of_new_pool = note_new_pool;
  Process::appeal_to_neighbours = [](int device) -> std::unique_ptr<Appeal> {
    return std::make_unique<CardAppeal>(device, answers.sleeps_after_ms != Status::kNever);
  };
}

}  // namespace

void join_neighbours(std::optional<bool> share, std::optional<double> sleep_when_idle) {
  if (share == false) answers.sleeps_after_ms = Status::kNever;
  if (sleep_when_idle) answers.sleeps_after_ms = static_cast<uint64_t>(*sleep_when_idle * 1000);
  if (share || sleep_when_idle) answers.shares = sleep_when_idle || *share;
  has_joined = true;
  process.for_each_pool(note_new_pool);
}

}  // namespace vrampool::core
