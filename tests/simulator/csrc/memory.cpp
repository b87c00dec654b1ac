// Device memory and pinned memory. Both are host memory under another name.
#include <c10/core/CPUAllocator.h>

#include <cstring>
#include <unordered_set>

#include "runtime.h"

namespace simulator {
namespace {

using Bytes = std::shared_ptr<c10::DataPtr>;

std::mutex& books = *new std::mutex;
Usage used[kMostDevices];
auto& pinned = *new std::unordered_set<const void*>;

// Filled with NaN, so that reading before a copy has landed cannot pass by luck.
Bytes fresh_bytes(size_t size) {
  auto bytes = std::make_shared<c10::DataPtr>(c10::GetDefaultCPUAllocator()->allocate(size));
  if (size) {
    std::memset(bytes->get(), 0xFF, size);
  }
  return bytes;
}

// What a storage owns: a share in some bytes, and an entry in the books that goes with it.
struct Share {
  Bytes bytes;
  std::function<void()> release;
};

c10::DataPtr share(Bytes bytes, c10::Device device, std::function<void()> release = [] {}) {
  auto destroy = [](void* context) {
    std::unique_ptr<Share> ended(static_cast<Share*>(context));
    std::lock_guard lock(books);
    ended->release();
  };
  void* data = bytes->get();
  return {data, new Share{std::move(bytes), std::move(release)}, destroy, device};
}

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    auto index = current_device();
    use_device(index);
    auto& usage = used[index];
    {
      std::lock_guard lock(books);
      TORCH_CHECK_WITH(
          OutOfMemoryError, usage.now + size <= capacity, "Simulated device out of memory. Tried to allocate ", size,
          " bytes on device ", int(index), ", which holds ", usage.now, " of ", capacity, ".");
      usage.peak = std::max(usage.peak, usage.now += size);
    }
    return share(fresh_bytes(size), {kType, index}, [&usage, size] { usage.now -= size; });
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    wait_for_device("storage copy");
    default_copy_data(target, source, size);
  }
};

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    use_device(current_device());
    auto bytes = fresh_bytes(size);
    const void* data = bytes->get();
    std::lock_guard lock(books);
    pinned.insert(data);
    return share(bytes, c10::kCPU, [data] { pinned.erase(data); });
  }

  void copy_data(void* target, const void* source, size_t size) const override {
    default_copy_data(target, source, size);
  }
};

} // namespace

size_t capacity = SIZE_MAX / 2;

Usage usage(c10::DeviceIndex index) {
  std::lock_guard lock(books);
  return used[index];
}

c10::Allocator* device_allocator() {
  static auto* allocator = new DeviceAllocator;
  return allocator;
}

c10::Allocator* pinned_allocator() {
  static auto* allocator = new PinnedAllocator;
  return allocator;
}

bool is_pinned(const void* data) {
  std::lock_guard lock(books);
  return data && pinned.count(data);
}

at::Tensor on_host(const at::Tensor& tensor) {
  c10::Storage storage = tensor.storage();
  if (!tensor.is_cpu()) {
    use_device(tensor.device().index());
    TORCH_CHECK(storage.nbytes() || !tensor.numel(), "The tensor's memory on the device has been freed.");
    auto bytes = static_cast<Share*>(storage.data_ptr().get_context())->bytes;
    storage = c10::Storage({}, storage.nbytes(), share(bytes, c10::kCPU), c10::GetDefaultCPUAllocator(), true);
  }
  auto twin = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  twin.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    twin.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  twin._set_conj(tensor.is_conj());
  twin._set_neg(tensor.is_neg());
  return twin;
}

} // namespace simulator
