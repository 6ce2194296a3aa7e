#include "cpu_kernel.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>

#include "pages.h"
#include "torch_api.h"

namespace mfusion {
namespace {

// Starting and joining a team of waiting threads takes a few microseconds, and work this small is
// in cache, where it runs quicker than its estimate.
constexpr int64_t kNanosecondsPerThread = 8'000;
// With less work for each thread, evening out the shares gains less than it costs.
constexpr int64_t kNanosecondsToClaim = 200'000;
constexpr int64_t kNanosecondsOfLeastClaim = 40'000;
// Taking the GIL back from a busy thread takes milliseconds, so short kernels keep it.
constexpr int64_t kNanosecondsWithGil = 50'000;
constexpr int32_t kOutOfMemory = -1;

// An OpenMP pool belongs to the thread that started it, and a fork copies that thread alone.
thread_local bool lost_its_pool = false;

struct Share {
  Share(int64_t tasks, int64_t turn, int64_t workers)
      : first(turn * (tasks / workers) + std::min(turn, tasks % workers)),
        count(tasks / workers + (turn < tasks % workers)) {}

  int64_t first;
  int64_t count;
};

// Of one share. The padding keeps threads off each other's cache lines.
struct Claimed {
  int64_t tasks;
  char padding[56];
};

class Scratch {
 public:
  ~Scratch() { std::free(data_); }

  // Null if memory has run out.
  void* reserve(size_t bytes) {
    if (bytes > capacity_) {
      const size_t capacity = (bytes + kAlignment - 1) / kAlignment * kAlignment;
      std::free(data_);
      data_ = std::aligned_alloc(kAlignment, capacity);
      capacity_ = data_ ? capacity : 0;
      if (capacity_ > kMaxRetainedBytes) prefer_huge_pages(static_cast<char*>(data_), capacity_);
    }
    return data_;
  }

  // A thread outlives every program, so it retains only a cache-sized buffer between kernels. A
  // larger one holds whole rows, whose kernel takes far longer than the allocation.
  void release_if_large() {
    if (capacity_ <= kMaxRetainedBytes) return;
    std::free(data_);
    data_ = nullptr;
    capacity_ = 0;
  }

 private:
  static constexpr size_t kAlignment = 64;
  static constexpr size_t kMaxRetainedBytes = 4 << 20;

  void* data_ = nullptr;
  size_t capacity_ = 0;
};

thread_local Scratch scratch_of_thread;

int available_threads() {
  if (!torch.openmp.parallel || lost_its_pool) return 1;
  // This also applies `torch.set_num_threads` to a thread that has not used PyTorch yet.
  return static_cast<int>(to_integer(call(torch.get_num_threads).get()));
}

template <typename Body>
void without_gil(Body body) {
  // At exit, Python ends a daemon thread that asks for the GIL by unwinding its stack, which would
  // free tensors without the GIL. Such a thread sleeps instead.
  struct SleepIfUnwound {
    bool has_gil = false;
    ~SleepIfUnwound() {
      while (!has_gil) pause();
    }
  } guard;
  PyThreadState* state = PyEval_SaveThread();
  body();
  PyEval_RestoreThread(state);
  guard.has_gil = true;
}

}  // namespace

// One run of a kernel, shared by its threads.
class CpuKernel::Job {
 public:
  Job(const CpuKernel& kernel, void* const* buffers, const int64_t* sizes, const int64_t* table)
      : kernel_(kernel), buffers_(buffers), sizes_(sizes), table_(table) {}

  // Always starts the whole team, as PyTorch does: for a smaller one OpenMP would end the spare
  // threads, and create them again for the next library call.
  void run(int team, int workers) {
    workers_ = workers;
    if (workers == 1) return run_as(0, 1);
    size_t routines = 0;
    for (const std::vector<Routine>& phase : kernel_.phases_) routines += phase.size();
    SmallArray<Claimed, 32> claimed(routines * workers);
    claimed_ = claimed.data();
    for (size_t i = 0; i < routines * workers; ++i) claimed_[i].tasks = 0;
    const auto body = [](void* job) {
      static_cast<Job*>(job)->run_as(torch.openmp.thread_number(), torch.openmp.team_size());
    };
    torch.openmp.parallel(body, this, team, 0);
  }

  int32_t status() const { return status_.load(std::memory_order_relaxed); }

 private:
  void run_as(int thread, int team) {
    const int workers = std::min(workers_, team);
    void* scratch = nullptr;
    if (const int64_t bytes = table_[kernel_.scratch_bytes_]; bytes > 0 && thread < workers) {
      scratch = scratch_of_thread.reserve(bytes);
      if (!scratch) report(kOutOfMemory);
    }
    // Threads learn of a failure at different times, so all of them still meet at every barrier.
    size_t earlier = 0;
    for (const std::vector<Routine>& phase : kernel_.phases_) {
      if (team > 1 && &phase != &kernel_.phases_.front()) torch.openmp.barrier();
      if (thread < workers) run_share(phase, earlier, thread, workers, scratch);
      earlier += phase.size();
    }
    if (scratch) scratch_of_thread.release_if_large();
  }

  void run_share(const std::vector<Routine>& phase, size_t number, int thread, int workers,
                 void* scratch) {
    // The odd tasks of each routine go to the threads after those that took the last odd ones.
    int64_t turn = thread;
    for (const Routine& routine : phase) {
      const int64_t tasks = table_[routine.tasks];
      ++number;
      if (tasks <= 0) continue;
      if (workers > 1 && tasks > workers &&
          table_[routine.nanoseconds] >= workers * kNanosecondsToClaim) {
        claim_tasks(routine, claimed_ + (number - 1) * workers_, thread, workers, scratch);
        continue;
      }
      const Share share(tasks, turn, workers);
      const int64_t odd = tasks % workers;
      turn += turn < odd ? workers - odd : -odd;
      run_tasks(routine, share.first, share.first + share.count, scratch);
    }
  }

  // Cores differ in speed. So each takes its own share half by half, which keeps that data in its
  // cache from one kernel to the next, and then helps with what is left of the others'.
  void claim_tasks(const Routine& routine, Claimed* claimed, int thread, int workers,
                   void* scratch) {
    const int64_t tasks = table_[routine.tasks];
    const int64_t least =
        std::max<int64_t>(tasks / (table_[routine.nanoseconds] / kNanosecondsOfLeastClaim), 1);
    for (int offset = 0; offset < workers; ++offset) {
      const int owner = (thread + offset) % workers;
      const Share share(tasks, owner, workers);
      const int64_t end = share.first + share.count, middle = end - share.count / 2;
      if (owner == thread) run_tasks(routine, share.first, middle, scratch);
      int64_t& taken = claimed[owner].tasks;  // of the second half
      while (status() == 0) {
        const int64_t left = end - middle - __atomic_load_n(&taken, __ATOMIC_RELAXED);
        if (left <= 0) break;
        const int64_t count = std::max(left / 2, least);
        const int64_t first = middle + __atomic_fetch_add(&taken, count, __ATOMIC_RELAXED);
        run_tasks(routine, first, std::min(first + count, end), scratch);
      }
    }
  }

  void run_tasks(const Routine& routine, int64_t first, int64_t end, void* scratch) {
    if (first >= end || status() != 0) return;
    if (const int32_t code = routine.function(buffers_, sizes_, scratch, first, end)) report(code);
  }

  void report(int32_t code) {
    int32_t none = 0;
    status_.compare_exchange_strong(none, code);
  }

  const CpuKernel& kernel_;
  void* const* buffers_;
  const int64_t* sizes_;
  const int64_t* table_;
  int workers_ = 1;
  Claimed* claimed_ = nullptr;  // for each routine and worker
  std::atomic<int32_t> status_ = 0;
};

CpuKernel::Routine::Routine(Fields fields)
    : function(reinterpret_cast<Function*>(fields.integer())),
      tasks(fields.integer()),
      nanoseconds(fields.integer()) {}

CpuKernel::CpuKernel(Fields fields)
    : name_(fields.text()),
      phases_(fields.each([](Fields phase) { return phase.records<Routine>(); })),
      sizes_(fields.integers()),
      scratch_bytes_(fields.integer()),
      failures_(fields) {}

void CpuKernel::run(void* const* buffers, const int64_t* size_table) const {
  SmallArray<int64_t, 64> sizes(sizes_.size());
  for (size_t i = 0; i < sizes_.size(); ++i) sizes[i] = size_table[sizes_[i]];

  int64_t nanoseconds = 0, most_tasks = 0;
  for (const std::vector<Routine>& phase : phases_) {
    int64_t tasks = 0;
    for (const Routine& routine : phase) {
      if (size_table[routine.tasks] <= 0) continue;
      tasks += size_table[routine.tasks];
      nanoseconds += size_table[routine.nanoseconds];
    }
    most_tasks = std::max(most_tasks, tasks);
  }
  const int64_t useful_threads = std::min(most_tasks, nanoseconds / kNanosecondsPerThread);
  const int team = useful_threads > 1 ? available_threads() : 1;
  const int workers = static_cast<int>(std::clamp<int64_t>(useful_threads, 1, team));

  Job job(*this, buffers, sizes.data(), size_table);
  if (nanoseconds > kNanosecondsWithGil) {
    without_gil([&] { job.run(team, workers); });
  } else {
    job.run(team, workers);
  }
  if (job.status() != 0) raise(job.status());
}

void CpuKernel::raise(int32_t status) const {
  if (status == kOutOfMemory) fail(PyExc_MemoryError, "no scratch memory for kernel " + name_);
  failures_.raise(name_, status);
}

void watch_for_forks() {
  pthread_atfork(nullptr, nullptr, [] { lost_its_pool = true; });
}

}  // namespace mfusion
