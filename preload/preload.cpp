// `vrampool run` preloads this into every process. Most never use CUDA, so it needs only the C library, and
// loads the pool when the process reaches for the driver. src/vrampool/_run/launch.py sets the variables.
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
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

// The old kind of search path also serves the dependencies of whatever its owner opens.
bool is_the_same_for_any_caller(const char* file) {
  auto has_rpath = [](dl_phdr_info* object, size_t, void*) {
    for (int index = 0; index < object->dlpi_phnum && *object->dlpi_name; ++index)
      if (const auto& segment = object->dlpi_phdr[index]; segment.p_type == PT_DYNAMIC)
        for (auto* one = reinterpret_cast<ElfW(Dyn)*>(object->dlpi_addr + segment.p_vaddr); one->d_tag; ++one)
          if (one->d_tag == DT_RPATH) return 1;
    return 0;
  };
  return !end_program && file && strchr(file, '/') && !strchr(file, '$') &&
         !dl_iterate_phdr(has_rpath, nullptr);
}

// For a library that is linked with the driver, and brings it in unseen. Standing in for cuInit would catch
// more of them, but would also displace the variables of that name that some loaders have.
void* open_and_look(const char* file, int mode) {
  void* library = real_dlopen()(file, mode);
  if (!library) return nullptr;
  if (dlsym(library, "cuDriverGetVersion")) watch_if_driver(kDriver, RTLD_NOLOAD);
  dlerror();
  return library;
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
  return (is_the_same_for_any_caller(file) ? open_and_look : real_dlopen())(file, mode);
}

// Shells leave this way, past every destructor.
void _exit(int status) {
  print_closing_table();
  for (;;) syscall(SYS_exit_group, status);
}
}
