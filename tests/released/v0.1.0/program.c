/* Uses every name of the released C interface. It must build with the released header and with today's. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <vrampool.h>

#define SAME(left, right) _Static_assert((left) == (right), #left)
#define FIELD(name, offset)                          \
  SAME(offsetof(vrampool_statistics, name), offset); \
  SAME(_Generic(((vrampool_statistics*)0)->name, uint64_t: 1, default: 0), 1)
#define FUNCTION(name, ...) SAME(_Generic(name, vrampool_status (*)(__VA_ARGS__): 1, default: 0), 1)
#define CHECK(condition) \
  if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)

SAME(VRAMPOOL_OK, 0);
SAME(VRAMPOOL_OUT_OF_MEMORY, 1);
SAME(VRAMPOOL_INVALID_ARGUMENT, 2);
SAME(VRAMPOOL_UNKNOWN_POINTER, 3);
SAME(VRAMPOOL_DRIVER_ERROR, 4);
SAME(VRAMPOOL_DEVICE, 0);
SAME(VRAMPOOL_PINNED, 1);
SAME(VRAMPOOL_MANAGED, 2);
SAME(VRAMPOOL_CURRENT_DEVICE, -1);
SAME(VRAMPOOL_DEFAULT_OWNER, 0);
SAME(VRAMPOOL_NO_STREAM, 1);
SAME(VRAMPOOL_STREAM_STAYS_ALIVE, 2);
SAME(VRAMPOOL_NO_LIMIT, SIZE_MAX);

FIELD(size, 0);
FIELD(reserved, 8);
FIELD(in_use, 16);
FIELD(unused, 24);
FIELD(pending, 32);
FIELD(peak_reserved, 40);
FIELD(peak_in_use, 48);
FIELD(driver_calls, 56);

FUNCTION(vrampool_allocate, void**, size_t, int, int, void*, unsigned, int);
FUNCTION(vrampool_free, void*, void*, unsigned);
FUNCTION(vrampool_record_stream, void*, void*, unsigned);
FUNCTION(vrampool_device_pointer, void**, void*);
FUNCTION(vrampool_owner, const char*, int*);
FUNCTION(vrampool_reserve, int, int, size_t);
FUNCTION(vrampool_set_limit, int, int, size_t);
FUNCTION(vrampool_stats, int, int, vrampool_statistics*);
FUNCTION(vrampool_free_unused, int, int);
SAME(_Generic(vrampool_last_error, const char* (*)(void): 1, default: 0), 1);

enum { MIB = 1 << 20 };

/* A library with more fields must not write past the size that it is given. */
static vrampool_statistics statistics(int kind) {
  struct {
    vrampool_statistics known;
    uint64_t beyond;
  } space = {.known.size = sizeof space.known, .beyond = 0x5afe};
  CHECK(vrampool_stats(kind, 0, &space.known) == VRAMPOOL_OK);
  CHECK(space.beyond == 0x5afe);
  return space.known;
}

static void use_each_kind(void) {
  int owner = -1;
  CHECK(vrampool_owner("released", &owner) == VRAMPOOL_OK && owner != VRAMPOOL_DEFAULT_OWNER);
  for (int kind = VRAMPOOL_DEVICE; kind <= VRAMPOOL_MANAGED; ++kind) {
    void *block = NULL, *for_kernels = NULL;
    CHECK(!vrampool_allocate(&block, 1000, kind, VRAMPOOL_CURRENT_DEVICE, NULL, VRAMPOOL_NO_STREAM, owner));
    CHECK(block && (uintptr_t)block % 512 == 0 && statistics(kind).in_use == 1024);
    CHECK(!vrampool_device_pointer(&for_kernels, block) && for_kernels == block);
    CHECK(!vrampool_record_stream(block, NULL, VRAMPOOL_STREAM_STAYS_ALIVE));
    CHECK(!vrampool_free(block, NULL, VRAMPOOL_NO_STREAM));
    CHECK(vrampool_free(block, NULL, 0) == VRAMPOOL_UNKNOWN_POINTER);
    CHECK(!vrampool_free_unused(kind, 0) && statistics(kind).reserved == 0);
  }
}

/* No two fields have the same value here, so none can take another's place. */
static void read_each_field(void) {
  void* block = NULL;
  CHECK(!vrampool_reserve(VRAMPOOL_DEVICE, 0, 256 * MIB));
  CHECK(!vrampool_allocate(&block, 100 * MIB, VRAMPOOL_DEVICE, 0, NULL, 0, VRAMPOOL_DEFAULT_OWNER));
  CHECK(!vrampool_free(block, NULL, 0) && !vrampool_free_unused(VRAMPOOL_DEVICE, 0));
  CHECK(!vrampool_reserve(VRAMPOOL_DEVICE, 0, 64 * MIB));
  CHECK(!vrampool_allocate(&block, 8 * MIB, VRAMPOOL_DEVICE, 0, NULL, 0, VRAMPOOL_DEFAULT_OWNER));
  vrampool_statistics now = statistics(VRAMPOOL_DEVICE);
  CHECK(now.reserved == 64 * MIB && now.in_use == 8 * MIB && now.unused == 56 * MIB && now.pending == 0);
  CHECK(now.peak_reserved == 256 * MIB && now.peak_in_use == 100 * MIB);
  CHECK(now.driver_calls > 0 && now.driver_calls < MIB);
  CHECK(!vrampool_free(block, NULL, 0));
}

static void be_refused(void) {
  void* block = NULL;
  CHECK(!vrampool_set_limit(VRAMPOOL_DEVICE, 0, 64 * MIB));
  CHECK(vrampool_allocate(&block, 128 * MIB, VRAMPOOL_DEVICE, 0, NULL, 0, 0) == VRAMPOOL_OUT_OF_MEMORY);
  CHECK(strlen(vrampool_last_error()) > 0);
  CHECK(!vrampool_set_limit(VRAMPOOL_DEVICE, 0, VRAMPOOL_NO_LIMIT));
  CHECK(!vrampool_allocate(&block, 128 * MIB, VRAMPOOL_DEVICE, 0, NULL, 0, 0));
  CHECK(vrampool_allocate(NULL, 1, VRAMPOOL_DEVICE, 0, NULL, 0, 0) == VRAMPOOL_INVALID_ARGUMENT);
}

int main(void) {
  use_each_kind();
  read_each_field();
  be_refused();
  puts("passed");
}
