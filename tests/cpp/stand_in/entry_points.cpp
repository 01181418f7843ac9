// The exported entries, which call through a slot as the real driver's do, and cuGetProcAddress.
#include <cstring>

#include "machine.hpp"

// clang-format off
#if defined(__aarch64__)
#define CALL_THROUGH(slot) "adrp x16, " slot "; ldr x16, [x16, :lo12:" slot "]; br x16;"
#else
// No call has more than eight words of arguments on the stack.
#define CALL_THROUGH(slot)                                                                     \
  "push %rbp; .cfi_def_cfa_offset 16; .cfi_offset %rbp, -16; mov %rsp, %rbp; .cfi_def_cfa_register %rbp;" \
  "sub $64, %rsp; .irp at, 0, 8, 16, 24, 32, 40, 48, 56; mov 16+\\at(%rbp), %rax; mov %rax, \\at(%rsp); .endr;" \
  "call *" slot "(%rip); leave; .cfi_def_cfa %rsp, 8; ret;"
#endif

#define CALL(name, since, symbol)                                                               \
  asm(".pushsection .data; .balign 8; slot_of_" #symbol ": .quad behind_" #symbol "; .popsection;" \
      ".pushsection .text; .balign 16; .globl " #symbol "; .type " #symbol ", %function;"       \
      #symbol ": .cfi_startproc;" CALL_THROUGH("slot_of_" #symbol) ".cfi_endproc;"              \
      ".size " #symbol ", . - " #symbol "; .popsection");                                       \
  extern "C" void entry_of_##symbol() asm(#symbol);
#define PER_THREAD CALL
#include "calls.inc"

// The real one has tens of thousands of relocations, and the watch counts on some of them.
asm(".pushsection .data; .balign 8; .rept 2000; .quad behind_cuInit; .endr; .popsection");
// clang-format on

namespace stand_in {
namespace {

struct EntryPoint {
  const char* name;
  int since;
  bool is_per_thread;
  void (*entry)();
};

const EntryPoint kEntryPoints[] = {
#define CALL(name, since, symbol) {#name, since, false, entry_of_##symbol},
#define PER_THREAD(name, since, symbol) {#name, since, true, entry_of_##symbol},
#include "calls.inc"
};

}  // namespace
}  // namespace stand_in

CUresult cuGetProcAddress_v2(const char* name, void** function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult* status) {
  if (!name || !function || flags > CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM)
    return CUDA_ERROR_INVALID_VALUE;
  *function = nullptr;
  CUdriverProcAddressQueryResult missing = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  for (const auto& entry : stand_in::kEntryPoints) {
    if (std::strcmp(entry.name, name) != 0) continue;
    missing = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
    if (entry.since <= version &&
        (!entry.is_per_thread || flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM))
      *function = reinterpret_cast<void*>(entry.entry);
  }
  if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : missing;
  return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t flags) {
  if (CUresult result = cuGetProcAddress_v2(name, function, version, flags, nullptr)) return result;
  return *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
