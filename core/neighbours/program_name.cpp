#include "neighbours/program_name.hpp"

#include <fstream>

namespace vrampool::core {
namespace {

std::string last_part(const std::string& path) { return path.substr(path.rfind('/') + 1, 100); }

}  // namespace

std::string program_name(const std::string& entry) {
  std::ifstream words("/proc/" + entry + "/cmdline");
  std::string word;
  auto next = [&] { return static_cast<bool>(std::getline(words, word, '\0')); };
  std::string program = next() ? last_part(word) : "";
  while (program.starts_with("python") && next() && word != "-" && !word.starts_with("-c")) {
    if (word == "-m") return next() ? last_part(word) : program;
    if (word.starts_with("-m")) return last_part(word.substr(2));
    if (!word.starts_with('-')) return last_part(word);
    if (word == "-W" || word == "-X") next();
  }
  return program;
}

}  // namespace vrampool::core
