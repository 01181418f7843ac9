#include "pool/arena.hpp"

#include "supply/slab_supply.hpp"

namespace vrampool::core {

Arena::Arena(const PoolSetting& setting, BlockTable& blocks, const Fences& fences)
    : setting_(setting), blocks_(blocks), fences_(fences) {
  current_lane_ = &lanes_.streamless;
  ++current_lane_->blocks;
}

[[gnu::noinline]] Lane& Arena::switch_lane(StreamKey key) {
  Lane& lane = lanes_.of_stream(key);
  if (&lane != current_lane_) {
    retire_recent();
    if (current_lane_->last_free == fences_.now()) unfenced_ += current_lane_->bytes;
  }
  --current_lane_->blocks;  // the current lane counts one extra, so that it is never swept
  ++lane.blocks;
  current_key_ = key;
  return *(current_lane_ = &lane);
}

[[gnu::noinline]] void Arena::keep_or_put_back(Range* block) {
  if (block->lane != current_lane_) return put_back(block, *block->lane);
  if (block->size > kLargestSmall) {
    retire_large();
    return recent_.keep_large(block);
  }
  // So many frees end a phase of the program. Those kept would scatter the next phase's blocks over its
  // pages.
  retire_recent();
  recent_.close();
  put_back(block, *block->lane);
}

void Arena::retire_recent() {
  retire_large();
  recent_.drain_small([&](Range* block) { put_back(block, *block->lane); });
}

bool Arena::is_own_stream(const Range* block, Sighting stream) {
  const Lane& own = *block->lane;
  if (stream.is_capturing || own.held) [[unlikely]]
    return stream.is_capturing && own.held && own.stream == stream.key;
  return own.stream == identity_of(stream.key) && (stream.device < 0 || stream.device == setting_.device);
}

Range* Arena::take_from_supply(size_t size, Lane& source, size_t in_use, const Means& means) {
  retire_recent();
  if (Range* block = take_at_hand(size, source)) return block;
  if (!fits([&] { supply(); })) return nullptr;
  supply_->refused = 0;
  return placement_.take_from_supply(supply(), size, source, in_use, means);
}

Range* Arena::take_from_other_class(size_t size, Lane& source) {
  retire_recent();
  space_.store.prepare(1);
  for (Zone zone = 0; zone < kZones; ++zone)
    for (Lane* lane : {&source, &space_.clean})
      if (Range* range = lane->bins(size > kLargestSmall, zone).find(size)) return space_.take(range, size);
  return nullptr;
}

Lane* Arena::lane_held_for(const Range* block, bool ordered, CaptureList open) {
  Lane& own = *block->lane;
  if (setting_.is_device_memory() && block->users == Range::Users::own_stream && (ordered || !own.stream))
    std::erase_if(open, [&](const auto& capture) { return capture->device != setting_.device; });
  return !open.empty() || own.held ? &lanes_.out_of_reach(std::move(open), own, ordered) : nullptr;
}

void Arena::put_back(Range* block, Lane& lane) {
  blocks_.remove(block);
  placement_.note_freed(*block);
  --block->lane->blocks;
  if (&lane != current_lane_ || !lane.stream) unfenced_ += block->size;
  if (!block->stitched) [[likely]]
    return space_.give(block, lane, fences_.now());
  supply_->take_apart(block, lane, fences_.now());
  has_stitched = true;
}

void Arena::release_off_card() {
  if (page_bytes().off_card() == 0) return;
  lanes().for_each_unheld([&](Lane& lane) { pages()->release_off_card(lane); });
  pages()->release_off_card(space_.clean);
}

// Pinned memory belongs to no device, and must not cost a context on one that the program does not use.
DeviceScope Arena::enter() {
  if (setting_.kind == Kind::pinned && !supply_) context_device_ = device_in_use(setting_.driver);
  return {setting_.driver, context_device_};
}

size_t Arena::growth_step() const { return setting_.maps_pages ? kPageSize : SlabSupply::kGranule; }

Supply& Arena::supply() {
  if (supply_) return *supply_;
  if (setting_.maps_pages && setting_.driver.plan_pages(setting_.device, kPageSize).addresses == 0)
    setting_.maps_pages = false;
  if (!setting_.maps_pages)
    return *(supply_ = std::make_unique<SlabSupply>(counted_, setting_.captures, space_, setting_.kind));
  supply_ = std::make_unique<PageSupply>(counted_, space_, setting_.device);
  for (int peer : peers_) supply_->open_to(peer);
  return *supply_;
}

bool Arena::add_slab(size_t size, SpinLock::Held& lock) {
  auto& slabs = static_cast<SlabSupply&>(supply());
  Driver* driver = counted_.operator->();
  Address start = 0;
  if (!fits([&] { start = (Unlocked(lock), driver->allocate_slab(setting_.kind, size)); })) return false;
  try {
    slabs.adopt({start, size});
  } catch (...) {
    counted_->free_slab(setting_.kind, start, size);
    throw;
  }
  return true;
}

size_t Arena::largest_hole(Lane& source) {
  retire_recent();
  size_t largest = 0;
  for (const Hole& hole : space_.holes(source, {kFine, kLargestSmall, Reach::kFew}))
    largest = std::max(largest, hole.size);
  return largest;
}

void Arena::shrink(size_t target, size_t floor) {
  retire_recent();
  size_t before = supply_->reserved();
  supply_->shrink(target, floor);
  lanes_.sweep();
  placement_.note_trim(before, supply_->reserved());
}

void Arena::open_to(int device) {
  if (std::ranges::count(peers_, device)) return;
  peers_.reserve(peers_.size() + 1);
  if (supply_) {
    DeviceScope scope = enter();
    supply_->open_to(device);
  }
  peers_.push_back(device);
}

}  // namespace vrampool::core
