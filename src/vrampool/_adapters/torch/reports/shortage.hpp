// The start of the out-of-memory text, in PyTorch's words: Accelerate, Lightning and log scrapers match them.
#pragma once

#include <c10/core/Allocator.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <unistd.h>

#include <optional>
#include <vector>

namespace vrampool {

// NVML's nvmlProcessInfo_t, whose header PyTorch's wheels may lack.
struct CardUser {
  unsigned pid;
  unsigned long long bytes;  // all ones if unknown
  unsigned gpu_instance, compute_instance;
};

// None where NVML is missing or refuses.
inline std::vector<CardUser> users_of_card(int device) {
  static void* const nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW);
  auto succeeds = []<class... Arguments>(const char* name, Arguments... arguments) {
    auto* function = reinterpret_cast<int (*)(Arguments...)>(nvml ? dlsym(nvml, name) : nullptr);
    return function && function(arguments...) == 0;
  };
  static const bool has_started = succeeds("nvmlInit_v2");
  char bus[32];
  void* card = nullptr;
  std::vector<CardUser> users(1024);
  unsigned count = users.size();
  bool is_known = has_started && cudaDeviceGetPCIBusId(bus, sizeof bus, device) == cudaSuccess &&
                  succeeds("nvmlDeviceGetHandleByPciBusId_v2", +bus, &card) &&
                  succeeds("nvmlDeviceGetComputeRunningProcesses_v3", card, &count, users.data());
  users.resize(is_known ? count : 0);
  return users;
}

inline std::string describe_shortage(size_t size, int device, size_t free_bytes, size_t total_bytes,
                                     std::optional<size_t> cap) {
  using c10::CachingAllocator::format_size;
  std::string text = c10::str("CUDA out of memory. Tried to allocate ", format_size(size), ". GPU ", device,
                              " has a total capacity of ", format_size(total_bytes), " of which ",
                              format_size(free_bytes), " is free. ");
  for (const CardUser& user : users_of_card(device)) {
    bool is_self = user.pid == static_cast<unsigned>(getpid());
    text += is_self ? "Including non-PyTorch memory, this process" : c10::str("Process ", user.pid);
    text += c10::str(" has ", ~user.bytes ? format_size(user.bytes) : "some", " memory in use. ");
  }
  return cap ? text + format_size(*cap) + " allowed; " : text;
}

}  // namespace vrampool
