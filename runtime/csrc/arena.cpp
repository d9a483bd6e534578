// The arena is one range of addresses that grows at its top, so whatever a large step has freed
// serves a smaller one, of any program.

#include "arena.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <memory>
#include <mutex>
#include <new>
#include <utility>

#include "exported.h"
#include "spans.h"

namespace tilegrad {
namespace {

#ifdef __SANITIZE_ADDRESS__  // it sees the bounds of what malloc gives alone
constexpr size_t kLeastFromArena = SIZE_MAX, kStack = 0;
#else
constexpr size_t kLeastFromArena = 1 << 14, kStack = 1 << 19;
#endif
constexpr size_t kGranule = 1 << 16, kRoomToGrow = size_t{1} << 40, kMostBytes = size_t{1} << 60;

constexpr size_t rounded(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

// 0 if the system refuses. It may choose another address.
uintptr_t map(uintptr_t wish, size_t size, int access) {
  void* memory = mmap(reinterpret_cast<void*>(wish), size, access, MAP_PRIVATE | MAP_ANON, -1, 0);
  return memory == MAP_FAILED ? 0 : reinterpret_cast<uintptr_t>(memory);
}

void unmap(uintptr_t start, size_t size) { munmap(reinterpret_cast<void*>(start), size); }

class Arena {
 public:
  static Arena& shared() {
    static Arena* const arena = new Arena;  // sessions may outlive static objects
    return *arena;
  }

  uintptr_t take(size_t size) {
    const std::lock_guard guard(lock_);
    if (const auto start = free_.take(size)) return *start;
    const bool is_top_free = !free_.all.empty() && free_.all.back().end == top_;
    grow(is_top_free ? size - (top_ - free_.all.back().start) : size);
    if (const auto start = free_.take(size)) return *start;
    unmap_free_spans();  // something lies in the way, or memory is short
    grow(size);
    if (const auto start = free_.take(size)) return *start;
    throw std::bad_alloc();
  }

  void give(Span span) {
    const std::lock_guard guard(lock_);
    free_.add(span);
  }

  size_t release() {
    const std::lock_guard guard(lock_);
    return unmap_free_spans();
  }

 private:
  // Others' mappings fill a gap from above, so the arena starts at the bottom of a wide one.
  Arena() : top_(map(0, kRoomToGrow, PROT_NONE)) {
    if (top_) unmap(top_, kRoomToGrow);
    if (!top_) top_ = reinterpret_cast<uintptr_t>(&map) / 2;  // a guess, under a limit on addresses
    top_ = rounded(top_, kGranule);
    const auto unlock = [] { shared().lock_.unlock(); };
    pthread_atfork([] { shared().lock_.lock(); }, unlock, unlock);
  }

  void grow(size_t size) {
    size = rounded(size, kGranule);
    if (const uintptr_t start = map(top_, size, PROT_READ | PROT_WRITE)) {
#ifdef MADV_HUGEPAGE  // a matrix's rows would each need a page's address translated
      madvise(reinterpret_cast<void*>(start), size, MADV_HUGEPAGE);
#endif
      free_.add({start, start + size});
      top_ = start + size;
    }
  }

  size_t unmap_free_spans() {
    size_t total = 0;
    for (const Span& span : std::exchange(free_.all, {})) {
      const uintptr_t start = std::min(rounded(span.start, kGranule), span.end);
      const uintptr_t end = std::max(span.end / kGranule * kGranule, start);
      if (start < end) unmap(start, end - start);
      if (end == top_) top_ = start;
      free_.add({span.start, start}), free_.add({end, span.end});
      total += end - start;
    }
    return total;
  }

  std::mutex lock_;
  FreeSpans free_;
  uintptr_t top_;
};

struct Stack {
  std::unique_ptr<char, decltype(&std::free)> bytes{nullptr, std::free};
  size_t used = 0;
};

thread_local Stack stack;

char* from_malloc(size_t size) {
  void* memory;
  if (posix_memalign(&memory, kLine, size)) throw std::bad_alloc();
  return static_cast<char*>(memory);
}

}  // namespace

// The line before the memory holds the size of both. Small pieces would split the arena's gaps.
void* borrow(size_t bytes) {
  if (bytes > kMostBytes) throw std::bad_alloc();
  const size_t size = kLine + rounded(bytes, kLine);
  char* start = size < kLeastFromArena ? from_malloc(kLine + bytes)
                                       : reinterpret_cast<char*>(Arena::shared().take(size));
  *reinterpret_cast<size_t*>(start) = size;
  return start + kLine;
}

void give_back(void* memory) {
  if (!memory) return;
  size_t* size = reinterpret_cast<size_t*>(static_cast<char*>(memory) - kLine);
  if (*size < kLeastFromArena) return std::free(size);
  const auto start = reinterpret_cast<uintptr_t>(size);
  Arena::shared().give({start, start + *size});
}

Scratch::Scratch(int64_t count) {
  const size_t bytes = std::min<size_t>(count, kMostBytes) * sizeof(float);
  Stack& own = stack;
  stacked_ = rounded(bytes + 1, kLine);
  if (own.used + stacked_ > kStack) {
    data_ = static_cast<float*>(borrow(bytes)), stacked_ = 0;
    return;
  }
  if (!own.bytes) own.bytes.reset(from_malloc(kStack));
  data_ = reinterpret_cast<float*>(own.bytes.get() + own.used);
  own.used += stacked_;
}

Scratch::~Scratch() {
  if (!stacked_) give_back(data_);
  stack.used -= stacked_;
}

}  // namespace tilegrad

// Returns to the system what no step is using, and says how many bytes that was.
EXPORTED size_t ReleaseMemory() { return tilegrad::Arena::shared().release(); }

// Null if there is not enough.
EXPORTED void* Borrow(size_t bytes) {
  try {
    return tilegrad::borrow(bytes);
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

// The pages of the first `unwanted` bytes go back to the system.
EXPORTED void GiveBack(void* memory, size_t unwanted) {
  static const size_t page = sysconf(_SC_PAGESIZE);
  const auto first = reinterpret_cast<uintptr_t>(memory);
  const uintptr_t start = tilegrad::rounded(first, page), end = (first + unwanted) / page * page;
  if (start < end) madvise(reinterpret_cast<void*>(start), end - start, MADV_DONTNEED);
  tilegrad::give_back(memory);
}
