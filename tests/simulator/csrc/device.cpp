// What torch asks of a device: which one is current, its streams and events, and its generators.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>

#include <cstring>

#include "runtime.h"

namespace simulator {
namespace {

// For each thread, as in CUDA. So a thread that forgets to choose its device makes a context on the first.
thread_local c10::DeviceIndex current = 0;
thread_local c10::StreamId current_streams[kMostDevices] = {};
std::atomic<c10::StreamId> newest_stream = 0;
std::atomic<unsigned> contexts = 0;
bool forked = false;

c10::DeviceIndex index_of(c10::DeviceIndex index) {
  return index < 0 ? current : index;
}

c10::Stream stream(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, {kType, index_of(device.index())}, id);
}

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override {
    return kType;
  }
  c10::DeviceIndex deviceCount() const noexcept override {
    return device_count;
  }
  c10::Device getDevice() const override {
    return {kType, current};
  }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < device_count, "Invalid device ordinal: ", device);
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current = index_of(device.index());
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(c10::Device device) const override {
    return stream(device, current_streams[index_of(device.index())]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return stream(device, 0);
  }
  c10::Stream getNewStream(c10::Device device, int) const override {
    use_device(index_of(device.index()));
    return stream(device, ++newest_stream);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }
  bool queryStream(const c10::Stream&) const override {
    return is_idle();
  }
  void synchronizeStream(const c10::Stream& which) const override {
    use_device(which.device_index());
    wait_for_device("stream");
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    use_device(index_of(index));
    wait_for_device("synchronize");
  }

  // An event is a place in the queue, counted from 1 because null stands for none.
  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(enqueued() + 1);
  }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void* event) const override {
    return completed() + 1 >= reinterpret_cast<uint64_t>(event);
  }
  void synchronizeEvent(void* event) const override {
    if (event) {
      wait_for_device("event", reinterpret_cast<uint64_t>(event) - 1);
    }
  }
};

// Its state is a seed and an offset, as that of CUDA's is.
struct Generator : c10::GeneratorImpl {
  uint64_t state[2] = {c10::default_rng_seed_val, 0};

  explicit Generator(c10::DeviceIndex index) : GeneratorImpl({kType, index_of(index)}, c10::DispatchKeySet(kKey)) {}
  void set_current_seed(uint64_t seed) override {
    state[0] = seed, state[1] = 0;
  }
  uint64_t current_seed() const override {
    return state[0];
  }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return current_seed();
  }
  void set_offset(uint64_t offset) override {
    state[1] = offset;
  }
  uint64_t get_offset() const override {
    return state[1];
  }
  void set_state(const c10::TensorImpl& bytes) override {
    TORCH_CHECK(bytes.is_cpu() && bytes.dtype() == at::kByte && bytes.numel() == sizeof state, "Invalid RNG state.");
    std::memcpy(state, bytes.data(), sizeof state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto bytes = at::empty({sizeof state}, at::kByte);
    std::memcpy(bytes.data_ptr(), state, sizeof state);
    return bytes.getIntrusivePtr();
  }
  Generator* clone_impl() const override {
    auto* twin = new Generator(device().index());
    std::memcpy(twin->state, state, sizeof state);
    return twin;
  }
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override {
    return true;
  }
  bool isAvailable() const override {
    return device_count > 0;
  }
  c10::DeviceIndex deviceCount() const override {
    return device_count;
  }
  c10::DeviceIndex getCurrentDevice() const override {
    return current;
  }
  bool hasPrimaryContext(c10::DeviceIndex index) const override {
    return has_context(index);
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    static auto* generators = new at::Generator[kMostDevices];
    auto& generator = generators[index_of(index)];
    return generator.defined() ? generator : generator = getNewGenerator(index);
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Generator>(index);
  }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    return pinned_allocator();
  }
  bool isPinnedPtr(const void* data) const override {
    return is_pinned(data);
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    c10::DeviceGuard guard(storage.device());
    auto data = device_allocator()->allocate(size);
    if (auto kept = std::min(size, storage.nbytes())) {
      device_allocator()->copy_data(data.get(), storage.data(), kept);
    }
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(size);
  }
};

} // namespace

int device_count = kMostDevices;

c10::DeviceIndex current_device() {
  return current;
}

void use_device(c10::DeviceIndex index) {
  TORCH_CHECK(!forked, "Cannot re-initialize the simulated device in a forked subprocess.");
  contexts |= 1u << index;
}

bool has_context(c10::DeviceIndex index) {
  return contexts >> index & 1;
}

bool is_bad_fork() {
  return forked;
}

at::Generator default_generator(c10::DeviceIndex index) {
  return at::detail::getPrivateUse1Hooks().getDefaultGenerator(index);
}

at::Generator next_draws(const at::Generator& of_device) {
  TORCH_CHECK(of_device.device().type() == kType, "Expected a generator of the device, but found ", of_device.device());
  auto& [seed, offset] = of_device.get<Generator>()->state;
  offset += 4;
  // The CPU's generator takes only the lower half of a seed, so the upper bits are mixed down.
  uint64_t mixed = (seed ^ seed >> 32 ^ offset << 32) * 0x9E3779B97F4A7C15;
  return at::make_generator<at::CPUGeneratorImpl>((mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9 >> 32);
}

void register_device() {
  c10::impl::registerDeviceGuard(kType, new Guard);
  c10::SetAllocator(kType, device_allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  pthread_atfork(nullptr, nullptr, [] { forked = contexts != 0; });
}

} // namespace simulator
