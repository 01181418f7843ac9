/* The C interface of libvrampool.so.1. Every module that links it shares the process's pools, with or
 * without Python. Calls are safe from any thread, return a status and never throw. A failed call changes
 * nothing. */
#ifndef VRAMPOOL_H
#define VRAMPOOL_H

#include <stddef.h>
#include <stdint.h>

/* The package's build and vrampool.__version__ read this line too. */
#define VRAMPOOL_VERSION "0.4.0"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum vrampool_status {
  VRAMPOOL_OK = 0,
  VRAMPOOL_OUT_OF_MEMORY = 1,
  VRAMPOOL_INVALID_ARGUMENT = 2,
  VRAMPOOL_UNKNOWN_POINTER = 3, /* not the start of a live block: freed already, or never ours */
  VRAMPOOL_DRIVER_ERROR = 4     /* no usable driver or device, or the driver refused a call */
} vrampool_status;

/* A kind of memory. There is one pinned pool for all devices, and one of each other kind per device. */
enum { VRAMPOOL_DEVICE = 0, VRAMPOOL_PINNED = 1, VRAMPOOL_MANAGED = 2 };

/* As a device: that of the calling thread's context, or 0 if it has none. */
enum { VRAMPOOL_CURRENT_DEVICE = -1 };

/* As an owner: counted under the name "c". */
enum { VRAMPOOL_DEFAULT_OWNER = 0 };

/* Flags that describe the stream argument: a cudaStream_t or CUstream, where NULL is the legacy stream.
 * With no flag, the handle is used only during the call. */
enum {
  /* Ignore the stream. The caller gets only finished memory, and its free outlasts all queued work. */
  VRAMPOOL_NO_STREAM = 1,
  /* A promise that the stream is not destroyed before the last use of any pool. Saves asking the driver
   * which stream the handle stands for. */
  VRAMPOOL_STREAM_STAYS_ALIVE = 2
};

#define VRAMPOOL_NO_LIMIT SIZE_MAX

/* Bytes, but for driver_calls. Later versions only add fields at the end. */
typedef struct vrampool_statistics {
  size_t size; /* set by the caller to sizeof(vrampool_statistics) */
  uint64_t reserved;
  uint64_t in_use;
  uint64_t unused;
  uint64_t pending;
  uint64_t peak_reserved;
  uint64_t peak_in_use;
  uint64_t driver_calls;
  uint64_t asleep;   /* in live blocks that sleep, and so are neither in use nor reserved */
  uint64_t overflow; /* the part of reserved that lies in host memory */
} vrampool_statistics;

/* The block is aligned to 512 bytes and usable in the order of the stream. A size of 0 gives NULL. */
vrampool_status vrampool_allocate(void** pointer, size_t size, int kind, int device, void* stream,
                                  unsigned flags, int owner);

/* Takes effect after the work queued so far on this stream, on the block's own, and on those recorded
 * for it. Freeing NULL does nothing. With a NULL stream and no flag, a block of another stream outlasts all
 * queued work: pass cudaStreamLegacy to mean that stream alone. */
vrampool_status vrampool_free(void* pointer, void* stream, unsigned flags);

/* Says that the block is also used on this stream. A pointer inside the block works too, more slowly. */
vrampool_status vrampool_record_stream(void* pointer, void* stream, unsigned flags);

/* The address by which the current device's kernels reach this byte of a live block. Only for pinned
 * memory can it differ from the pointer. */
vrampool_status vrampool_device_pointer(void** device_pointer, void* pointer);

/* The owner to pass to vrampool_allocate so that blocks are counted under this name. */
vrampool_status vrampool_owner(const char* name, int* owner);

/* Grows the pool to at least this size, and keeps it so until vrampool_free_unused. */
vrampool_status vrampool_reserve(int kind, int device, size_t size);

/* Caps reserved bytes. Trims first, and fails if the pool still holds more. */
vrampool_status vrampool_set_limit(int kind, int device, size_t limit);

vrampool_status vrampool_stats(int kind, int device, vrampool_statistics* statistics);

/* Waits for pending frees, except during a capture, then gives back every wholly unused page. */
vrampool_status vrampool_free_unused(int kind, int device);

/* From now on, the device blocks that this thread makes belong to the region of this name, in any library.
 * NULL means no region. */
vrampool_status vrampool_region(const char* name);

/* Moves these regions off the card, or with none the whole process, and keeps every address. Each list ends
 * with NULL, and may be NULL itself. The regions in discard sleep too, and wake as zeros. Waits up to so many
 * seconds for running work. */
vrampool_status vrampool_sleep(const char* const* regions, const char* const* discard, double timeout);

/* Brings these regions back, or with none all that sleeps. Waits up to so many seconds for room. */
vrampool_status vrampool_wake(const char* const* regions, double timeout);

/* Why this thread's last failed call failed. Valid until its next failure. */
const char* vrampool_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
