#include "turns.h"

#include <thread>

namespace mfusion::model {

// To the next core that can go on, or else to the last one that waits, which then reports it.
void Turns::pass_on() {
  std::lock_guard lock(mutex_);
  const auto cores = static_cast<int64_t>(seats_.size()), from = turn_;
  for (int64_t step = 1; step <= cores; ++step) {
    const Seat& seat = seats_[(from + step) % cores];
    if (!seat.is_ready) continue;
    turn_ = (from + step) % cores;
    if (seat.is_ready()) break;
  }
  seats_[turn_].woken.notify_one();
}

void Turns::await_turn(int64_t core) {
  std::unique_lock lock(mutex_);
  seats_[core].woken.wait(lock, [&] { return turn_ == core || error_; });
  if (error_) std::rethrow_exception(error_);
}

bool Turns::wait(std::function<bool()> is_over) {
  if (is_over()) return true;
  const int64_t core = turn_;
  seats_[core].is_ready = is_over;
  pass_on();
  await_turn(core);
  return is_over();
}

void Turns::run(const std::function<void(int64_t)>& work) {
  auto guarded = [&](auto step) {
    try {
      step();
    } catch (...) {
      std::lock_guard lock(mutex_);
      if (!error_) error_ = std::current_exception();
      for (Seat& seat : seats_) seat.woken.notify_one();
    }
  };
  auto run_thread = [&](int64_t core) {
    guarded([&] {
      await_turn(core);
      work(core);
      seats_[core].is_ready = nullptr;
      pass_on();
    });
  };
  std::vector<std::thread> threads;
  guarded([&] {
    for (size_t core = 0; core < seats_.size(); ++core) threads.emplace_back(run_thread, core);
  });
  for (std::thread& thread : threads) thread.join();
  if (error_) std::rethrow_exception(error_);
}

}  // namespace mfusion::model
