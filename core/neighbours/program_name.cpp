#include "neighbours/program_name.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <sstream>

namespace vrampool::core {
namespace {

std::string last_part(const std::string& path) { return path.substr(path.rfind('/') + 1, 100); }

std::string start_of_file(const std::string& path) {
  std::string text(4096, '\0');
  int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  ssize_t size = file < 0 ? 0 : read(file, text.data(), text.size());
  if (file >= 0) close(file);
  text.resize(size < 0 ? 0 : static_cast<size_t>(size));
  return text;
}

}  // namespace

std::string program_name(const std::string& entry) {
  std::istringstream words(start_of_file("/proc/" + entry + "/cmdline"));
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
