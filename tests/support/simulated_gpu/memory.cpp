#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <map>
#include <unordered_map>
#include <vector>

#include "tests/support/simulated_gpu/machine.h"

namespace simulated {

constinit thread_local Toucher toucher;

namespace {

// Addresses are never used twice, so a use after release finds nothing.
constexpr size_t kArenaBytes = size_t{1} << 38;
constexpr size_t kPage = size_t{1} << 16;
constexpr size_t kWord = 2;  // The smallest element of a tensor.

struct Access {
  WorkNumber work = 0;  // 0: never.
  std::uint32_t phase = 0;
  std::uint32_t thread = 0;
};

struct History {
  Access write;
  Access read;
};

struct Allocation {
  char* begin;
  size_t bytes;
  std::unique_ptr<History[], decltype(&std::free)>
      words;  // From calloc, whose untouched pages are free.
};

char* arena = nullptr;
std::vector<std::shared_ptr<Allocation>> owner_of_page;
size_t bytes_in_use = 0;
size_t touched = 0;
std::map<const char*, size_t> pinned;
std::unordered_map<std::uintptr_t, History> shared_words;

bool lies_in(const void* pointer, const void* begin, const void* end) {
  return pointer >= begin && pointer < end;
}
bool is_device(const void* pointer) {
  return arena != nullptr && lies_in(pointer, arena, arena + kArenaBytes);
}

void on_bad_address(int number, siginfo_t* info, void* /*context*/) {
  if (is_device(info->si_addr)) fault("host code touched device memory");
  std::signal(number, SIG_DFL);
}

void map_arena() {
  arena = static_cast<char*>(
      mmap(nullptr, kArenaBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  require(arena != MAP_FAILED, "no address space for device memory");
  struct sigaction action {};
  action.sa_sigaction = on_bad_address;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);
}

Allocation& allocation_of(const void* pointer, size_t bytes) {
  const size_t page = (static_cast<const char*>(pointer) - arena) / kPage;
  Allocation* found = page < owner_of_page.size() ? owner_of_page[page].get() : nullptr;
  require(
      found != nullptr && static_cast<const char*>(pointer) + bytes <= found->begin + found->bytes,
      "an access is out of bounds, or its memory was freed");
  return *found;
}

void check_order(const Access& earlier, const Access& now) {
  if (earlier.work != now.work) {
    require(earlier.work == 0 || is_ordered_before_running_work(earlier.work),
            "streams race: an event or a wait is missing");
  } else if (toucher.kernel != nullptr) {
    const bool by_barrier = earlier.phase >= toucher.block_first_phase && earlier.phase < now.phase;
    require(by_barrier || (earlier.phase == now.phase && earlier.thread == now.thread),
            "threads race: a barrier is missing");
  }
}

void note(History& history, const Access& now, Use use) {
  require(use != Use::kRead || history.write.work != 0, "memory is read that was never written");
  check_order(history.write, now);
  if (use == Use::kWrite) check_order(history.read, now);
  (use == Use::kWrite ? history.write : history.read) = now;
}

Access access_now() { return {running_work(), toucher.phase, toucher.thread}; }

void touch_shared(const char* pointer, size_t bytes, Use use) {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  for (std::uintptr_t word = address / kWord; word * kWord < address + bytes; ++word) {
    History& history = shared_words[word];
    if (history.write.phase < toucher.block_first_phase) history = {};
    note(history, access_now(), use);
  }
}

void touch_from_kernel(const char* pointer, size_t bytes, Use use) {
  const Kernel* kernel = toucher.kernel;
  if (kernel == nullptr || lies_in(pointer, toucher.stack, toucher.stack_end)) return;
  if (is_device(pointer)) return touch(pointer, bytes, use);
  if (lies_in(pointer, kernel->shared, kernel->shared_end))
    return touch_shared(pointer, bytes, use);
  const auto* arguments = static_cast<const char*>(kernel->arguments.get());
  require(use == Use::kRead && (lies_in(pointer, kernel->constants, kernel->shared) ||
                                lies_in(pointer, arguments, arguments + kernel->argument_bytes)),
          "a kernel used a host pointer");
}

}  // namespace

Place place_of(const void* pointer) {
  if (is_device(pointer)) return Place::kDevice;
  auto after = pinned.upper_bound(static_cast<const char*>(pointer));
  if (after == pinned.begin()) return Place::kPageable;
  --after;
  return pointer < after->first + after->second ? Place::kPinned : Place::kPageable;
}

size_t device_bytes_free() { return (setting("SIMULATED_MEMORY", 2048) << 20) - bytes_in_use; }

void* allocate_device(size_t bytes) {
  if (bytes > device_bytes_free()) return nullptr;
  if (arena == nullptr) map_arena();
  char* begin = arena + (owner_of_page.size() + 1) * kPage;
  owner_of_page.emplace_back();  // A gap, to catch negative indices.
  auto* words =
      static_cast<History*>(std::calloc(only_counts() ? 1 : bytes / kWord + 1, sizeof(History)));
  owner_of_page.insert(owner_of_page.end(), bytes / kPage + 1,
                       std::make_shared<Allocation>(Allocation{begin, bytes, {words, std::free}}));
  require(owner_of_page.size() * kPage < kArenaBytes, "the address space is used up");
  // Kernels that read what was never written are caught anyway, and touched pages slow mprotect.
  const size_t poisoned = std::min(bytes, kPage);
  mprotect(begin, poisoned, PROT_READ | PROT_WRITE);
  std::memset(begin, 0xff, poisoned);  // NaN, as a float.
  mprotect(begin, poisoned, PROT_NONE);
  bytes_in_use += bytes;
  return begin;
}

void release_device(void* pointer) {
  require(is_device(pointer) && allocation_of(pointer, 0).begin == pointer,
          "cudaFree got a foreign pointer");
  const size_t bytes = allocation_of(pointer, 0).bytes;
  const size_t pages = bytes / kPage + 1;
  bytes_in_use -= bytes;
  // Mapping afresh drops the page tables too, which mprotect would otherwise keep walking.
  require(mmap(pointer, pages * kPage, PROT_NONE,
               MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) == pointer,
          "mmap failed");
  std::fill_n(&owner_of_page[(static_cast<char*>(pointer) - arena) / kPage], pages, nullptr);
}

void note_pinned(void* pointer, size_t bytes) {
  if (bytes > 0) {
    pinned[static_cast<char*>(pointer)] = bytes;
  } else {
    require(pinned.erase(static_cast<char*>(pointer)) == 1, "cudaFreeHost got a foreign pointer");
  }
}

void open_device_memory(bool open) {
  if (arena == nullptr) return;
  require(
      mprotect(arena, owner_of_page.size() * kPage, open ? PROT_READ | PROT_WRITE : PROT_NONE) == 0,
      "mprotect failed");
}

void touch(const void* pointer, size_t bytes, Use use) {
  require(is_device(pointer), "a library got a host pointer");
  const Allocation& allocation = allocation_of(pointer, bytes);
  const size_t offset = static_cast<const char*>(pointer) - allocation.begin;
  const Access now = access_now();
  for (size_t word = offset / kWord; word * kWord < offset + bytes; ++word) {
    History& history = allocation.words[word];
    if (history.write.work != now.work && (use == Use::kWrite || history.read.work != now.work))
      touched += kWord;
    note(history, now, use);
  }
}

size_t bytes_touched() { return touched; }

// GCC calls these from code that is compiled with -fsanitize=kernel-address,alignment,bounds.
// NOLINTBEGIN(bugprone-reserved-identifier)
#define SIMULATED_HOOKS(size)                              \
  void __asan_load##size##_noabort(const char* pointer) {  \
    touch_from_kernel(pointer, size, Use::kRead);          \
  }                                                        \
  void __asan_store##size##_noabort(const char* pointer) { \
    touch_from_kernel(pointer, size, Use::kWrite);         \
  }

extern "C" {
SIMULATED_HOOKS(1)
SIMULATED_HOOKS(2)
SIMULATED_HOOKS(4)
SIMULATED_HOOKS(8)
SIMULATED_HOOKS(16)
void __asan_loadN_noabort(const char* pointer, size_t bytes) {
  touch_from_kernel(pointer, bytes, Use::kRead);
}
void __asan_storeN_noabort(const char* pointer, size_t bytes) {
  touch_from_kernel(pointer, bytes, Use::kWrite);
}
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char* /*module*/) {}
void __asan_after_dynamic_init() {}
void __ubsan_handle_type_mismatch_v1() { fault("an access is misaligned"); }
void __ubsan_handle_out_of_bounds() { fault("an index is out of bounds"); }
}
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace simulated
