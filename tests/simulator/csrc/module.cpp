// The Python module. It includes the other parts, because each would spend most of a minute on torch's headers.
#include <pybind11/functional.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "collectives.cpp"
#include "device.cpp"
#include "kernels.cpp"
#include "memory.cpp"
#include "queue.cpp"

PYBIND11_MODULE(_simulator, module) {
  using namespace simulator;
  module.def("install", [](int devices, pybind11::object count_wait) {
    device_count = devices;
    on_wait = [count_wait = count_wait.release()](const std::string& reason) {
      pybind11::gil_scoped_acquire held;
      count_wait(reason);
    };
    register_device();
    register_kernels();
  });
  module.def("has_context", has_context);
  module.def("is_bad_fork", is_bad_fork);
  module.def("default_generator", default_generator);
  module.def("set_capacity", [](size_t bytes) { capacity = bytes; });
  module.def("memory_allocated", [](c10::DeviceIndex index) { return usage(index).now; });
  module.def("max_memory_allocated", [](c10::DeviceIndex index) { return usage(index).peak; });
  module.def("stall", [](double seconds) {
    enqueue([seconds] { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); });
  });
  module.def("drain", [] { wait_for_device("exit"); });
  module.def("collectives_over", collectives_over);
}
