#include "pages.h"

#include <sys/mman.h>
#include <unistd.h>

namespace mfusion {

#ifdef __linux__

namespace {

constexpr uintptr_t kHugePage = 2 << 20;
// MADV_POPULATE_WRITE, which older headers lack and Linux before 5.14 harmlessly refuses.
constexpr int kPopulateForWriting = 23;
const uintptr_t kPage = sysconf(_SC_PAGESIZE);

struct Range {
  uintptr_t begin;
  uintptr_t end;

  static Range of(char* data, int64_t bytes) {
    const auto begin = reinterpret_cast<uintptr_t>(data);
    return {begin, begin + bytes};
  }

  // The whole pages within the range. If there are none, this is an empty range at its end.
  Range pages(uintptr_t page) const {
    const uintptr_t first = (begin + page - 1) / page * page, last = end / page * page;
    return first < last ? Range{first, last} : Range{end, end};
  }

  void advise(int advice) const {
    if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, advice);
  }

  bool ends_resident() const {
    unsigned char state = 0;
    return mincore(reinterpret_cast<void*>(end - kPage), kPage, &state) == 0 && (state & 1);
  }
};

}  // namespace

void prefer_huge_pages(char* data, int64_t bytes) {
  Range::of(data, bytes).pages(kHugePage).advise(MADV_HUGEPAGE);
}

// Huge pages make a first write about four times as fast. Each is left for the thread that writes
// it to fault in, which clears them in parallel and leaves them in that core's cache. The small
// pages at the edges cost a third less when they are faulted in together.
void prepare_for_writing(char* data, int64_t bytes) {
  if (bytes < static_cast<int64_t>(kHugePage)) return;
  const Range all = Range::of(data, bytes).pages(kPage);
  if (all.ends_resident()) return;  // malloc has reused memory
  const Range middle = all.pages(kHugePage);
  middle.advise(MADV_HUGEPAGE);
  Range{middle.end, all.end}.advise(kPopulateForWriting);
  // A heap that has just grown is resident at the start only.
  const Range head = {all.begin, middle.begin};
  if (head.begin < head.end && !head.ends_resident()) head.advise(kPopulateForWriting);
}

void discard_pages(char* data, int64_t bytes) {
  Range::of(data, bytes).pages(kHugePage).advise(MADV_DONTNEED);
}

#else

void prefer_huge_pages(char*, int64_t) {}
void prepare_for_writing(char*, int64_t) {}
void discard_pages(char*, int64_t) {}

#endif

}  // namespace mfusion
