#include "neighbours/protocol.hpp"

#include <algorithm>

#include "base/environment.hpp"

namespace vrampool::core {
namespace {

constexpr uint64_t Holding::* kFigures[] = {&Holding::device,  &Holding::total,  &Holding::reserved,
                                            &Holding::in_use,  &Holding::asleep, &Holding::spare,
                                            &Holding::by_sleep};

void require(bool condition) {
  if (!condition) fail_sharing("its answer is malformed");
}

// The largest, as far as they fit one message, and the rest as one.
void say_amounts(int socket, Say what, Amounts amounts) {
  constexpr std::string_view kRest = "others";
  std::ranges::stable_sort(amounts, std::greater(), &Amounts::value_type::second);
  std::string names;
  std::vector<uint64_t> sizes;
  size_t rest = 0;
  for (const auto& [name, bytes] : amounts) {
    if (names.size() + name.size() + kRest.size() + 2 > Message::kMostText) {
      rest += bytes;
      continue;
    }
    names.append(name.c_str()).push_back(0);
    sizes.push_back(bytes);
  }
  if (rest > 0) {
    names.append(kRest).push_back(0);
    sizes.push_back(rest);
  }
  if (!sizes.empty()) say(socket, what, names, sizes);
}

Amounts amounts_in(const Message& message) {
  Amounts amounts;
  size_t start = 0;
  for (uint64_t bytes : message.words) {
    size_t end = message.text.find('\0', start);
    require(end != std::string::npos);
    amounts.emplace_back(message.text.substr(start, end - start), bytes);
    start = end + 1;
  }
  return amounts;
}

}  // namespace

void say(int socket, Say what, std::string text, std::vector<uint64_t> words) {
  if (!send_message(socket, {static_cast<Verb>(what), kProtocol, std::move(words), std::move(text)}, kNoTime))
    throw Hangup();
}

void say_status(int socket, const Status& status, bool with_paging) {
  for (const Holding& card : status.cards) {
    std::vector<uint64_t> figures;
    for (auto figure : kFigures) figures.push_back(card.*figure);
    say(socket, Say::card, card.uuid, figures);
    say_amounts(socket, Say::libraries, card.by_library);
    say_amounts(socket, Say::outside, card.outside);
    if (with_paging && card.paging)
      say(socket, Say::paging, {},
          {card.paging->in, card.paging->out, static_cast<uint64_t>(card.paging->seconds * 1e9)});
  }
  say(socket, Say::told, status.name,
      {status.shares, status.is_asleep, status.is_giving, status.idle_ms, status.sleeps_after_ms});
}

void hear_status(const Message& message, Status& status) {
  const std::vector<uint64_t>& words = message.words;
  Say what = say_of(message);
  if (what == Say::card) {
    require(words.size() == std::size(kFigures) && status.cards.size() < environment::kMostDevices);
    Holding& card = status.cards.emplace_back(Holding{message.text});
    for (size_t index = 0; index < words.size(); ++index) card.*kFigures[index] = words[index];
  } else if (what == Say::told) {
    require(words.size() == 5);
    status.name = message.text;
    status.shares = words[0];
    status.is_asleep = words[1];
    status.is_giving = words[2];
    status.idle_ms = words[3];
    status.sleeps_after_ms = words[4];
  } else if (what == Say::paging) {
    require(words.size() == 3 && !status.cards.empty());
    status.cards.back().paging = {words[0], words[1], static_cast<double>(words[2]) / 1e9};
  } else {
    require((what == Say::libraries || what == Say::outside) && !status.cards.empty());
    (what == Say::outside ? status.cards.back().outside : status.cards.back().by_library) =
        amounts_in(message);
  }
}

}  // namespace vrampool::core
