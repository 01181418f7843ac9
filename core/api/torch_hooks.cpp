#include "api/torch_hooks.hpp"

#include "process/process.hpp"

namespace vrampool::core {
namespace {

Address address_of(void* pointer) { return reinterpret_cast<Address>(pointer); }
StreamRef ref_of(TorchStream stream) {
  return {address_of(stream.handle), stream.lasting ? StreamRef::Life::lasting : StreamRef::Life::passing,
          stream.device};
}
TorchBlock for_torch(const Pool& pool, Block block) {
  return {reinterpret_cast<void*>(block.start), block.size,
          pool.setting().kind == Kind::pinned ? kPinnedPool : pool.setting().device, block.is_subdivided};
}
Match match_for(bool may_be_inside) { return may_be_inside ? Match::inside : Match::start; }

class Hooks final : public TorchHooks {
 public:
  void* allocate(size_t size, int device, TorchStream stream) override {
    return allocate_from(process.pool(Kind::device, device), size, ref_of(stream));
  }

  void* allocate_at_once(size_t size, int device, TorchStream stream) override {
    return allocate_from(process.pool(Kind::device, device), size, ref_of(stream), true);
  }

  void* allocate_pinned(size_t size, TorchStream stream) override {
    return allocate_from(process.pool(Kind::pinned, 0), size, ref_of(stream));
  }

  void* allocate_for_process(size_t size, int device, TorchStream stream) override {
    regions::Outside outside;
    return allocate(size, device, stream);
  }

  const char* shortage() override { return shortage_.c_str(); }
  const int* visits_to_regions() override { return &regions::visits; }
  bool is_in_region() override { return regions::current() != 0; }

  void* allocate_segment(size_t size, int device) override {
    Pool& pool = process.pool(Kind::device, device);
    void* segment = allocate_from(pool, size, StreamRef{});
    if (segment) pool.set_subdivided(address_of(segment), true);
    return segment;
  }

  void free_segment(void* segment, int device) noexcept override {
    try {
      Pool& pool = process.pool(Kind::device, device);
      pool.set_subdivided(address_of(segment), false);
      pool.free(address_of(segment), StreamRef{});
    } catch (const std::exception&) {
      // The driver has failed. The segment stays taken, which is safe.
    }
  }

  bool free(void* block) noexcept override {
    try {
      return process.free(address_of(block));
    } catch (const std::exception&) {
      // The driver has failed. If the block is ours it stays taken, which is safe.
      auto found = process.find(address_of(block), Match::start);
      return found && !found->block.is_subdivided;
    }
  }

  bool record_stream(void* address, bool may_be_inside, TorchStream stream) override {
    return process.record_stream(address_of(address), ref_of(stream), match_for(may_be_inside));
  }

  bool record_pinned(void* block, void* address, TorchStream stream) override {
    Pool* pool = existing_pool(kPinnedPool);
    if (!pool) return false;
    if (pool->record_stream(address_of(block), ref_of(stream), Match::start)) return true;
    // Another library's array, or a tensor over part of one. Pageable memory is spared the search.
    return process.locate(address_of(address)).kind == Kind::pinned &&
           pool->record_stream(address_of(address), ref_of(stream), Match::inside);
  }

  TorchBlock block_at(void* address, bool may_be_inside) override {
    auto found = process.find(address_of(address), match_for(may_be_inside));
    return found ? for_torch(*found->pool, found->block) : TorchBlock{};
  }

  void for_each_block(void (*visit)(void*, TorchBlock), void* context) override {
    process.for_each_device_pool([&](Pool& pool) {
      for (Block block : pool.blocks_of(owner_)) visit(context, for_torch(pool, block));
    });
  }

  TorchUsage usage(int device) override {
    Pool* pool = existing_pool(device);
    return pool ? pool->with_ledger([&](Ledger& ledger) { return usage_in(ledger); }) : TorchUsage{};
  }

  TorchUsage reset_peaks(int device) override {
    Pool* pool = existing_pool(device);
    if (!pool) return {};
    return pool->with_ledger([&](Ledger& ledger) {
      TorchUsage before = usage_in(ledger);
      ledger.reset_peaks(owner_);
      return before;
    });
  }

  void set_limit(int device, size_t bytes) override {
    static_assert(kNoLimit == SIZE_MAX);
    process.pool(Kind::device, device).with_ledger([&](Ledger& ledger) {
      ledger.by_owner[owner_].limit = bytes;
    });
  }

  bool is_limited(int device) override { return process.pool(Kind::device, device).limit() != kNoLimit; }
  size_t capacity(int device) override { return process.driver().total_memory(device); }
  size_t headroom(int device) override { return process.pool(Kind::device, device).headroom(owner_); }

  void trim() override {
    process.for_each_device_pool([](Pool& pool) { pool.trim(Pool::Trim::to_floor); });
  }

  size_t pending_above_floor(int device) override {
    return process.pool(Kind::device, device).pending_above_floor();
  }

  void trim_finished(int device) override {
    if (Pool* pool = existing_pool(device)) pool->trim(Pool::Trim::to_floor_no_wait);
  }

  void trim_pinned() override {
    if (Pool* pool = existing_pool(kPinnedPool)) pool->trim(Pool::Trim::to_floor);
  }

  void add_cache(void (*empty)()) override {
    process.pressure.add({Cost::cache, [empty](const Demand&) { return empty(), true; }});
  }
  bool is_idle(int device) override { return process.pool(Kind::device, device).is_idle(); }
  bool capture_is_open() override { return process.capture_is_open(); }
  void notice_capture(TorchStream stream, int device) override {
    process.captures().notice(ref_of(stream), device);
  }

 private:
  static Pool* existing_pool(int device) {
    return device == kPinnedPool ? process.existing_pool(Kind::pinned, 0)
                                 : process.existing_pool(Kind::device, device);
  }

  TorchUsage usage_in(Ledger& ledger) const {
    const Usage& usage = ledger.usage(owner_);
    // To PyTorch, a tensor that sleeps is still allocated.
    size_t bytes = usage.bytes + usage.asleep, reach = usage.reach + usage.asleep;
    return {{bytes, std::max(bytes, usage.peak_bytes), usage.bytes_ever},
            {usage.blocks, usage.peak_blocks, usage.blocks_ever},
            {reach, std::max(reach, usage.peak_reach), reach + ledger.released_ever},
            ledger.growths,
            ledger.shrinks};
  }

  [[gnu::always_inline]] void* allocate_from(Pool& pool, size_t size, StreamRef stream,
                                             bool has_fallback = false) {
    try {
      return reinterpret_cast<void*>(pool.allocate(
          {size, stream, owner_, nullptr, true, pool.setting().kind == Kind::pinned, has_fallback}));
    } catch (const Error& error) {
      if (error.status != VRAMPOOL_OUT_OF_MEMORY) throw;
      shortage_ = error.what();
      return nullptr;
    }
  }

  static inline thread_local std::string shortage_;
  const Owner owner_ = process.owners.named("torch");
};

}  // namespace

TorchHooks& torch_hooks() {
  static TorchHooks* hooks = new Hooks;
  return *hooks;
}

}  // namespace vrampool::core
