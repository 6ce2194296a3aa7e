// Runs cores that wait for each other. They are threads, of which one runs at a time.
#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <vector>

namespace mfusion::model {

class Turns {
 public:
  explicit Turns(int64_t cores) : seats_(cores) {}

  // Calls `work` for each core, and rethrows the first exception.
  void run(const std::function<void(int64_t core)>& work);
  // Lets the other cores run until `is_over` holds. Returns false if none of them can go on.
  bool wait(std::function<bool()> is_over);

 private:
  struct Seat {
    std::condition_variable woken;
    std::function<bool()> is_ready = [] { return true; };  // empty once the core has ended
  };

  void pass_on();
  void await_turn(int64_t core);

  std::vector<Seat> seats_;
  std::mutex mutex_;
  int64_t turn_ = 0;
  std::exception_ptr error_;
};

}  // namespace mfusion::model
