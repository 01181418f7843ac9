// `vrampool run` preloads this into every process. Most never use CUDA, so it needs only the C library, and
// loads the pool when the process reaches for the driver. src/vrampool/_run/launch.py sets the variables.
#include <dlfcn.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

namespace {

constexpr char kDriver[] = "libcuda.so.1", kPool[] = "libvrampool.so.1";

void (*end_program)() = nullptr;

// Only for the first process. They are copies, since a program may write over its environment.
pid_t first_process = 0;
char *usage_file, *python, **first_environment;

auto real_dlopen() {
  static void* next = nullptr;
  void* found = __atomic_load_n(&next, __ATOMIC_RELAXED);
  if (!found) __atomic_store_n(&next, found = dlsym(RTLD_NEXT, "dlopen"), __ATOMIC_RELAXED);
  return reinterpret_cast<void* (*)(const char*, int)>(found);
}

void* load_pool() {
  void* loaded = real_dlopen()(kPool, RTLD_NOW | RTLD_NOLOAD);
  // A Python starts its own vrampool. One that has none is pooled only if that was asked for.
  if (dlsym(RTLD_DEFAULT, "Py_IsInitialized") && (loaded || !getenv("VRAMPOOL_RUN_EVERYTHING")) &&
      !end_program)
    return nullptr;
  Dl_info own;
  if (loaded || !dladdr(kPool, &own)) return loaded;
  char path[PATH_MAX];
  const char* slash = strrchr(own.dli_fname, '/');
  snprintf(path, sizeof path, "%.*s%s", slash ? static_cast<int>(slash + 1 - own.dli_fname) : 0,
           own.dli_fname, kPool);
  if (void* pool = real_dlopen()(path, RTLD_NOW)) return pool;
  fprintf(stderr, "vrampool: process %d runs without the pool: %s\n", getpid(), dlerror());
  return nullptr;
}

[[gnu::noinline]] void watch_if_driver(const char* file, int mode) {
  static thread_local bool is_starting = false;  // the pool opens the driver too
  const char* slash = file ? strrchr(file, '/') : nullptr;
  if (!file || strncmp(slash ? slash + 1 : file, kDriver, strlen("libcuda.so")) != 0 || is_starting) return;
  is_starting = true;
  if (void* pool = real_dlopen()(file, RTLD_LAZY | (mode & RTLD_NOLOAD)) ? load_pool() : nullptr) {
    if (void* begin = dlsym(pool, "vrampool_begin_program")) reinterpret_cast<void (*)()>(begin)();
    end_program = reinterpret_cast<void (*)()>(dlsym(pool, "vrampool_end_program"));
  }
  is_starting = false;
}

[[gnu::constructor]] void begin() {
  const char *first = getenv("VRAMPOOL_RUN_FIRST"), *usage = getenv("VRAMPOOL_RUN_USAGE");
  const char* interpreter = getenv("VRAMPOOL_RUN_PYTHON");
  if (first && usage && interpreter && atoi(first) == getpid()) {
    size_t count = 0;
    while (environ[count]) ++count;
    first_environment = static_cast<char**>(calloc(count + 1, sizeof(char*)));
    for (size_t index = 0; first_environment && index < count; ++index)
      first_environment[index] = strdup(environ[index]);
    usage_file = strdup(usage);
    python = strdup(interpreter);
    first_process = getpid();
  }
  if (dlsym(RTLD_DEFAULT, "cuDriverGetVersion")) watch_if_driver(kDriver, RTLD_NOLOAD);
  dlerror();
}

// A Python has done this by itself, and removed the file.
void print_closing_table() {
  if (first_process != getpid() || access(usage_file, F_OK) != 0) return;
  first_process = 0;
  sigset_t children;
  sigemptyset(&children);
  sigaddset(&children, SIGCHLD);
  sigprocmask(SIG_BLOCK, &children, nullptr);
  const char* words[] = {python, "-c", "from vrampool._run import launch; launch.close_for_program()",
                         nullptr};
  pid_t child = 0;
  if (posix_spawn(&child, python, nullptr, nullptr, const_cast<char**>(words), first_environment) == 0)
    waitpid(child, nullptr, 0);
}

[[gnu::destructor]] void end() {
  if (end_program) end_program();
  print_closing_table();
}

}  // namespace

extern "C" {

// The loader finds files by who called it, so this must end in a jump, which the build's -O2 makes it.
void* dlopen(const char* file, int mode) noexcept {
  watch_if_driver(file, mode);
  return real_dlopen()(file, mode);
}

// For a library that is linked with the driver, and brings it in unseen. Its version hides it from dlsym.
__asm__(".symver init_driver, cuInit@VRAMPOOL");
int init_driver(unsigned flags) {
  constexpr int kNoDevice = 100;
  watch_if_driver(kDriver, RTLD_NOLOAD);
  void* driver = real_dlopen()(kDriver, RTLD_LAZY | RTLD_NOLOAD);
  return driver ? reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"))(flags) : kNoDevice;
}

// Shells leave this way, past every destructor.
void _exit(int status) {
  print_closing_table();
  for (;;) syscall(SYS_exit_group, status);
}
}
