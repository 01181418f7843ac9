// Writes down a PyTorch program's blocks, and which of them each launch names. It stands in for the pool, and
// knows one device and one stream. sequence.py has the format.
#include <cuda.h>
#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {

using Word = uintptr_t;

struct Block {
  size_t size, number;
};
struct Line {
  std::string text, names{};
  CUevent start = nullptr, end = nullptr;
};

std::recursive_mutex mutex;
std::map<Word, Block> blocks;
std::map<Word, size_t> kernels{{0, 0}};
std::vector<Line> lines;

void name(std::vector<size_t>& numbers, const void* bytes, size_t size) {
  for (size_t at = 0; at + sizeof(Word) <= size; at += sizeof(Word)) {
    Word word;
    std::memcpy(&word, static_cast<const char*>(bytes) + at, sizeof word);
    auto next = blocks.upper_bound(word);
    if (next-- != blocks.begin() && word - next->first < next->second.size &&
        !std::ranges::count(numbers, next->second.number))
      numbers.push_back(next->second.number);
  }
}

std::vector<size_t> named_by(Word function, void** arguments, void** extra) {
  std::vector<size_t> numbers;
  if (!arguments && extra) name(numbers, extra[1], *static_cast<size_t*>(extra[3]));
  size_t offset = 0, size = 0;
  for (size_t index = 0;
       arguments && !(cuKernelGetParamInfo(reinterpret_cast<CUkernel>(function), index, &offset, &size) &&
                      cuFuncGetParamInfo(reinterpret_cast<CUfunction>(function), index, &offset, &size));
       ++index)
    name(numbers, arguments[index], size);
  return numbers;
}

CUevent mark() {
  CUevent event = nullptr;
  cuEventCreate(&event, 0);
  cuEventRecord(event, nullptr);
  return event;
}

enum class Role { lookup, launch, configured_launch, copy };
using Function = CUresult (*)(Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word);
std::vector<std::pair<Function, Role>> hooked;
void* wrap(const char* symbol, void* real);

template <size_t kIndex>
CUresult hook(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, Word k) {
  std::lock_guard lock(mutex);
  auto [real, role] = hooked[kIndex];
  auto list = [](Word word) { return reinterpret_cast<void**>(word); };
  if (role == Role::lookup) {
    CUresult result = real(a, b, c, d, e, f, g, h, i, j, k);
    if (!result && *list(b)) *list(b) = wrap(reinterpret_cast<char*>(a), *list(b));
    return result;
  }
  Word function = role == Role::launch ? a : role == Role::copy ? 0 : b;
  std::vector<size_t> numbers = role == Role::launch ? named_by(a, list(j), list(k))
                                : function           ? named_by(b, list(c), list(d))
                                                     : std::vector<size_t>();
  if (!function) name(numbers, std::array{a, b}.data(), 2 * sizeof(Word));
  Line line{"launch " + std::to_string(kernels.try_emplace(function, kernels.size()).first->second)};
  for (size_t number : numbers) line.names += " " + std::to_string(number);
  line.start = mark();
  CUresult result = real(a, b, c, d, e, f, g, h, i, j, k);
  line.end = mark();
  lines.push_back(line);
  return result;
}

void* wrap(const char* symbol, void* real) {
  static const std::map<std::string, Role> roles{
      {"cuGetProcAddress", Role::lookup}, {"cuLaunchKernel", Role::launch},
      {"cuMemcpyAsync", Role::copy},      {"cuLaunchKernelEx", Role::configured_launch},
      {"cuMemcpyHtoDAsync", Role::copy},  {"cuMemcpyDtoHAsync", Role::copy},
      {"cuMemcpyDtoDAsync", Role::copy},  {"cuMemsetD8Async", Role::copy}};
  static constexpr auto hooks = []<size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array<Function, 64>{hook<kIndex>...};
  }(std::make_index_sequence<64>());
  auto role = roles.find({symbol, std::strcspn(symbol, "_")});
  auto function = reinterpret_cast<Function>(real);
  if (role == roles.end() || std::ranges::count(hooks, function)) return real;
  size_t index = std::ranges::find(hooked, function, &std::pair<Function, Role>::first) - hooked.begin();
  if (index == hooked.size()) hooked.emplace_back(function, role->second);
  return reinterpret_cast<void*>(hooks.at(index));
}

}  // namespace

// Before CUDA starts. It points the driver's own table of symbols at the hooks.
extern "C" void start() {
  link_map* driver = nullptr;
  dlinfo(dlopen("libcuda.so.1", RTLD_NOW), RTLD_DI_LINKMAP, &driver);
  Word symbols = 0, names = 0;
  for (auto* entry = driver->l_ld; entry->d_tag; ++entry) {
    if (entry->d_tag == DT_SYMTAB) symbols = entry->d_un.d_ptr;
    if (entry->d_tag == DT_STRTAB) names = entry->d_un.d_ptr;
  }
  Word page = symbols / 4096 * 4096;
  mprotect(reinterpret_cast<void*>(page), names - page, PROT_READ | PROT_WRITE | PROT_EXEC);
  for (auto* one = reinterpret_cast<ElfW(Sym)*>(symbols); reinterpret_cast<Word>(one + 1) <= names; ++one)
    if (ELF64_ST_TYPE(one->st_info) == STT_FUNC && one->st_shndx) {
      void* real = reinterpret_cast<void*>(driver->l_addr + one->st_value);
      one->st_value =
          reinterpret_cast<Word>(wrap(reinterpret_cast<char*>(names) + one->st_name, real)) - driver->l_addr;
    }
}

extern "C" Word allocate(size_t size, int, CUstream stream) {
  std::lock_guard lock(mutex);
  static size_t count = 0;
  static CUcontext context = nullptr;
  if (!context) {
    CUmemoryPool pool = nullptr;
    cuuint64_t all = UINT64_MAX;
    cuDevicePrimaryCtxRetain(&context, 0);
    cuDeviceGetDefaultMemPool(&pool, 0);
    cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &all);
  }
  CUdeviceptr start = 0;
  if (size == 0 || cuCtxSetCurrent(context) || cuMemAllocAsync(&start, size, stream)) return 0;
  blocks[start] = {size, count++};
  lines.push_back({"allocate " + std::to_string(size)});
  return start;
}

extern "C" void release(Word start, size_t, int, CUstream stream) {
  std::lock_guard lock(mutex);
  if (auto block = blocks.extract(start)) {
    lines.push_back({"free " + std::to_string(block.mapped().number)});
    cuMemFreeAsync(start, stream);
  }
}

extern "C" void begin_round() { void(std::lock_guard(mutex)), lines.push_back({"round"}); }

// Once the GPU is idle.
extern "C" void save(const char* path) {
  std::lock_guard lock(mutex);
  FILE* file = std::fopen(path, "w");
  for (const Line& line : lines) {
    float milliseconds = 0;
    std::fputs(line.text.c_str(), file);
    if (line.start && !cuEventElapsedTime(&milliseconds, line.start, line.end))
      std::fprintf(file, " %.0f%s", 1e3 * milliseconds, line.names.c_str());
    std::fputc('\n', file);
  }
  std::fclose(file);
}
