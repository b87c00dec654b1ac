// The device's own thread. All streams share it, so no race between streams can show.
#include <ATen/Parallel.h>
#include <pybind11/pybind11.h>

#include <condition_variable>
#include <deque>
#include <thread>

#include "runtime.h"

namespace simulator {
namespace {

struct Queue {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::function<void()>> work;
  std::atomic<uint64_t> enqueued = 0, completed = 0;
  // As on a real device, a kernel's error reaches the host only when that next waits.
  std::exception_ptr error;

  void serve() {
    at::init_num_threads();
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait(lock, [&] { return !work.empty(); });
      auto next = std::move(work.front());
      work.pop_front();
      lock.unlock();
      std::exception_ptr raised;
      try {
        next();
      } catch (...) {
        raised = std::current_exception();
      }
      next = nullptr;
      lock.lock();
      error = error ? error : raised;
      completed++;
      changed.notify_all();
    }
  }
};

// Never destroyed, because its thread runs until the process ends.
Queue& queue = *new Queue;

} // namespace

std::function<void(const std::string&)> on_wait;

uint64_t enqueued() {
  return queue.enqueued;
}

uint64_t completed() {
  return queue.completed;
}

bool is_idle() {
  return completed() == enqueued();
}

void enqueue(std::function<void()> work) {
  std::lock_guard lock(queue.mutex);
  if (queue.enqueued++ == 0) {
    std::thread([] { queue.serve(); }).detach();
  }
  queue.work.push_back(std::move(work));
  queue.changed.notify_all();
}

void launch(std::function<void()> work) {
  is_idle() ? work() : enqueue(std::move(work));
}

void wait_for_device(const std::string& reason, uint64_t until) {
  on_wait(reason);
  std::optional<pybind11::gil_scoped_release> released;
  if (PyGILState_Check()) {
    released.emplace();
  }
  std::unique_lock lock(queue.mutex);
  queue.changed.wait(lock, [&] { return queue.completed >= until; });
  if (queue.error) {
    std::rethrow_exception(std::exchange(queue.error, nullptr));
  }
}

} // namespace simulator
