// Sizes as people write and read them. In C++ because programs with no Python also obey VRAMPOOL_LIMIT.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace vrampool::core {

constexpr size_t kMiB = size_t{1} << 20;

constexpr size_t round_down(size_t value, size_t step) { return value / step * step; }
constexpr size_t round_up(size_t value, size_t step) { return round_down(value + step - 1, step); }

// Reads "512", "1.5GiB" or, where there is a whole to take it of, "90%".
size_t parse_size(std::string_view text, std::optional<size_t> whole = {});

std::string format_size(size_t bytes);
std::string format_address(uintptr_t address);
// Short and printable whatever the text, so that it is safe in a terminal.
std::string in_quotes(std::string_view text);
// For the end of a message, of sentences that each end with ". ".
inline std::string without_last_stop(const std::string& text) { return text.substr(0, text.rfind(". ")); }

}  // namespace vrampool::core
