#include "base/sizes.hpp"

#include <algorithm>
#include <cinttypes>
#include <cstdio>

#include "base/error.hpp"

namespace vrampool::core {
namespace {

using Wide = unsigned __int128;

std::string_view trimmed(std::string_view text) {
  size_t first = text.find_first_not_of(" \t\r\n");
  if (first == text.npos) return {};
  return text.substr(first, text.find_last_not_of(" \t\r\n") - first + 1);
}

std::string_view take_digits(std::string_view& text) {
  std::string_view digits = text.substr(0, text.find_first_not_of("0123456789"));
  text.remove_prefix(digits.size());
  return digits;
}

// The number times the unit, rounded down, exact for any count of digits. A number past 64 bits counts as
// the largest that fits, which is still too large and can't overflow Wide.
Wide multiply(std::string_view integer, std::string_view decimals, size_t unit) {
  Wide number = 0, carry = 0;
  for (char digit : integer)
    number = std::min<Wide>(number * 10 + static_cast<Wide>(digit - '0'), UINT64_MAX);
  for (auto digit = decimals.rbegin(); digit != decimals.rend(); ++digit)
    carry = (static_cast<Wide>(*digit - '0') * unit + carry) / 10;
  return number * unit + carry;
}

// Bytes per unit, or 0 if it is none.
size_t unit_bytes(std::string unit) {
  for (char& c : unit) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  if (unit.empty() || unit == "b") return 1;
  size_t binary = 1, decimal = 1;
  for (std::string prefix : {"k", "m", "g", "t"}) {
    binary *= 1024;
    decimal *= 1000;
    if (unit == prefix || unit == prefix + "ib") return binary;
    if (unit == prefix + "b") return decimal;
  }
  return 0;
}

}  // namespace

std::string in_quotes(std::string_view text) {
  std::string shown(text.substr(0, 40));
  std::ranges::replace_if(shown, [](char c) { return c < ' ' || c > '~'; }, '?');
  return "'" + shown + (text.size() > shown.size() ? "...'" : "'");
}

size_t parse_size(std::string_view text, std::optional<size_t> whole) {
  auto refuse_as = [&](const char* cause) { refuse(in_quotes(text) + " is not a size: " + cause); };
  std::string_view rest = trimmed(text);
  if (rest.starts_with('-')) refuse_as("it is negative");

  std::string_view integer = take_digits(rest), decimals;
  if (rest.starts_with('.')) {
    rest.remove_prefix(1);
    decimals = take_digits(rest);
  }
  if (integer.empty() && decimals.empty()) refuse_as("write a number and a unit, such as 512MiB");

  rest = trimmed(rest);
  if (rest == "%") {
    if (!whole) refuse_as("a percentage has no meaning here");
    bool has_fraction = decimals.find_first_not_of('0') != decimals.npos;
    if (multiply(integer, {}, 1) + has_fraction > 100) refuse_as("it is over 100%");
    return static_cast<size_t>(multiply(integer, decimals, *whole) / 100);
  }
  size_t unit = unit_bytes(std::string(rest));
  if (unit == 0)
    refuse_as("the units are KiB, MiB, GiB, TiB, k, m, g, t (binary) and kB, MB, GB, TB (decimal)");
  if (unit == 1 && !decimals.empty()) refuse_as("a fraction needs a unit, or % for a share of the memory");
  Wide bytes = multiply(integer, decimals, unit);
  if (bytes > INT64_MAX) refuse_as("it is larger than any address space");
  return static_cast<size_t>(bytes);
}

std::string format_size(size_t bytes) {
  if (bytes < 1024) return std::to_string(bytes) + " B";
  static constexpr const char* kUnits[] = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double value = static_cast<double>(bytes) / 1024;
  int unit = 0;
  for (; value >= 1024; value /= 1024) ++unit;
  // In whole hundredths, because %f would follow the locale.
  auto hundredths = static_cast<unsigned>(value * 100 + 0.5);
  char text[32];
  std::snprintf(text, sizeof text, "%u.%02u %s", hundredths / 100, hundredths % 100, kUnits[unit]);
  return text;
}

std::string format_address(uintptr_t address) {
  char text[24];
  std::snprintf(text, sizeof text, "0x%" PRIxPTR, address);
  return text;
}

}  // namespace vrampool::core
