// Chooses the free bytes that a stitched block is made of. Pages map only whole, so all its parts are whole
// pages, but for the first, which may begin inside one, and the last, which may end inside one.
#pragma once

#include "supply/pages.hpp"

namespace vrampool::core {

class Scraps {
 public:
  // `head`: the parts that the block has already, which leave no room for a first that begins inside a page.
  Scraps(const Pages& pages, const Holes& holes, std::span<const Span> head = {});

  // The largest block that they make.
  size_t capacity() const { return whole_bytes_ + opening_.size + closing_.size; }
  // In order. There must be the capacity.
  std::vector<Span> pick(const Pages& pages, size_t size);

 private:
  struct Run : Span {
    Zone zone;
  };

  void add(const Pages& pages, Span free, Zone zone);

  std::vector<Run> whole_;
  size_t whole_bytes_ = 0;
  Span opening_{}, closing_{};  // the largest free end of a page, and the largest free start of one
};

}  // namespace vrampool::core
