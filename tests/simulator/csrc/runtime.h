// What the parts of the simulated accelerator share. tests/simulator/__init__.py says what it models.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>

namespace simulator {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr auto kKey = c10::DispatchKey::PrivateUse1;
constexpr int kMostDevices = 8;

// queue.cpp: the work that the host has handed over, done in order.
bool is_idle();
void enqueue(std::function<void()> work);
// Does the work at once if nothing is ahead of it, which gives the same results sooner.
void launch(std::function<void()> work);
uint64_t enqueued();
uint64_t completed();
// Blocks the host, as a driver does: no Python signal handler runs meanwhile.
void wait_for_device(const std::string& reason, uint64_t until = enqueued());
extern std::function<void(const std::string&)> on_wait;

// memory.cpp
struct Usage {
  size_t now = 0, peak = 0;
};
extern size_t capacity;
Usage usage(c10::DeviceIndex index);
c10::Allocator* device_allocator();
c10::Allocator* pinned_allocator();
bool is_pinned(const void* data);
// A CPU tensor over the same bytes. It keeps them alive, even if the device tensor's storage is resized.
at::Tensor on_host(const at::Tensor& tensor);

// device.cpp
extern int device_count;
c10::DeviceIndex current_device();
// Notes that this process has a context on the device. It raises in a child that was forked after one.
void use_device(c10::DeviceIndex index);
bool has_context(c10::DeviceIndex index);
bool is_bad_fork();
at::Generator default_generator(c10::DeviceIndex index);
// A CPU generator for one kernel, which moves the device's generator on.
at::Generator next_draws(const at::Generator& of_device);
void register_device();

// kernels.cpp
void register_kernels();

} // namespace simulator
