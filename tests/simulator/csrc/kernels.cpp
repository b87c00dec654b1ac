// The device's operators: each CPU kernel, behind the checks and the waits that a real device has.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <set>

#include "runtime.h"

namespace simulator {
namespace {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

// They touch no data, so the CPU's kernels take device tensors as they are.
const std::set<std::string> kViews = {
    "as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_", "is_set_to"};
// torch would take these apart, or expect a kernel under another name.
const std::set<std::string> kWhole = {"convolution", "convolution_backward"};
// Those defined below, and one that draws without taking a generator, which the Python side composes.
const std::set<std::string> kOwn = {"empty", "empty_strided", "resize_", "native_dropout", "_fused_sdp_choice"};

std::string short_name(const c10::OperatorHandle& op) {
  return op.operator_name().name.substr(sizeof "aten:");
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) {
    return value.toTensor().defined() ? change(value.toTensor()) : value;
  }
  if (!value.isTensorList() && !value.isOptionalTensorList()) {
    return value;
  }
  c10::impl::GenericList changed(value.toList().elementType());
  for (const auto& item : value.toListRef()) {
    changed.push_back(map_tensors(item, change));
  }
  return changed;
}

void each_tensor(const IValue& value, const std::function<void(const Tensor&)>& visit) {
  map_tensors(value, [&](const Tensor& tensor) { return visit(tensor), tensor; });
}

Stack run_on_cpu(const c10::OperatorHandle& op, Stack arguments) {
  at::AutoDispatchBelowADInplaceOrView below;
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &arguments);
  return arguments;
}

// One call of an operator on the device.
class Call {
 public:
  Call(const c10::OperatorHandle& op, Stack arguments) : op_(op), schema_(op.schema()), given_(std::move(arguments)) {
    for (size_t place = 0; place < given_.size(); place++) {
      if (given_[place].isDevice()) {
        check_device(given_[place].toDevice());
      }
      each_tensor(given_[place], [&](const Tensor& tensor) { check(tensor, schema_.arguments()[place]); });
    }
    bool reads = op.hasTag(at::Tag::dynamic_output_shape) && short_name(op) != "index";
    for (const auto& result : schema_.returns()) {
      reads |= result.type()->str().rfind("Tensor", 0) != 0;
    }
    waits_ |= reads;
  }

  Stack run() {
    c10::DeviceGuard guard(*device_);
    if (waits_) {
      wait_for_device(short_name(op_));
    }
    if (!is_idle()) {
      if (auto results = defer()) {
        return *results;
      }
      wait_for_device(short_name(op_) + ", whose results' shapes the simulator cannot foresee");
    }
    auto arguments = host_arguments(on_host, /*draws=*/true);
    return keep(arguments, run_on_cpu(op_, arguments), /*with_values=*/true);
  }

 private:
  void check_device(c10::Device device) {
    device_ = device_.value_or(device);
    TORCH_CHECK(
        device == *device_, "Expected all tensors to be on the same device, but found at least two devices, ",
        *device_, " and ", device, "! (", schema_.name(), ")");
  }

  void check(const Tensor& tensor, const c10::Argument& argument) {
    // A mask is turned into indices by counting, and indices from the host are copied with a wait.
    bool indexes = argument.name() == "indices" && argument.type()->str() == "Tensor?[]";
    waits_ |= indexes && (tensor.is_cpu() || tensor.dtype() == at::kBool);
    bool is_number = !tensor.dim() && !is_written(argument) && short_name(op_).rfind("_fused_", 0) != 0;
    if (!tensor.is_cpu() || !(indexes || is_number || (argument.name() == "lr" && !tensor.dim()))) {
      check_device(tensor.device());
    }
  }

  Stack host_arguments(const std::function<Tensor(const Tensor&)>& convert, bool draws) const {
    Stack arguments;
    for (size_t place = 0; place < given_.size(); place++) {
      const auto& value = given_[place];
      if (schema_.arguments()[place].type()->str() == "Generator?") {
        auto source = value.isNone() ? default_generator(device_->index()) : value.toGenerator();
        arguments.emplace_back(next_draws(draws ? source : source.clone()));
      } else {
        arguments.push_back(value.isDevice() ? IValue(c10::Device(c10::kCPU)) : map_tensors(value, convert));
      }
    }
    return arguments;
  }

  // Gives the results memory on the device. `arguments` are those that the CPU's kernel has run on.
  Stack keep(const Stack& arguments, Stack results, bool with_values) const {
    auto fill = [&](const Tensor& target, const Tensor& source) {
      return with_values ? on_host(target).copy_(source), target : target;
    };
    for (size_t place = 0; place < given_.size(); place++) {
      if (is_written(schema_.arguments()[place]) && given_[place].isTensor() && given_[place].toTensor().defined()) {
        const auto &target = given_[place].toTensor(), &written = arguments[place].toTensor();
        if (target.sizes() != written.sizes()) {
          fill(target.resize_(written.sizes()), written);
        }
      }
    }
    for (size_t place = 0; place < results.size(); place++) {
      if (const auto* alias = schema_.returns()[place].alias_info()) {
        results[place] = aliased(*alias);
      } else {
        results[place] = map_tensors(results[place], [&](const Tensor& result) {
          return fill(at::empty_like(result, result.options().device(device_)), result);
        });
      }
    }
    return results;
  }

  IValue aliased(const c10::AliasInfo& alias) const {
    for (size_t place = 0; place < given_.size(); place++) {
      if (const auto* own = schema_.arguments()[place].alias_info(); own && *own == alias) {
        return given_[place];
      }
    }
    TORCH_CHECK(false, schema_.name(), " returns a view, and so belongs among kViews.");
  }

  // The host must go on while the arguments are not ready. So a run on zeros shows the shapes of the results.
  std::optional<Stack> defer() const {
    // A Python number stays what it is, since as a tensor it would widen the result's type.
    auto blank = [](const Tensor& t) { return t.is_cpu() ? snapshot(t) : at::zeros_like(on_host(t)); };
    auto zeros = host_arguments(blank, /*draws=*/false);
    Stack shapes;
    try {
      shapes = run_on_cpu(op_, zeros);
    } catch (const c10::Error&) {
      return std::nullopt;
    }
    auto results = keep(zeros, shapes, /*with_values=*/false);
    // A number from the host is read when the kernel is launched.
    auto arguments = host_arguments([](const Tensor& t) { return t.is_cpu() ? snapshot(t) : on_host(t); }, true);
    std::vector<Tensor> targets;
    each_new(schema_, results, [&](const Tensor& result) { targets.push_back(on_host(result)); });
    enqueue([op = op_, arguments, targets] {
      auto target = targets.begin();
      each_new(op.schema(), run_on_cpu(op, arguments), [&](const Tensor& result) { (target++)->copy_(result); });
    });
    return results;
  }

  static Tensor snapshot(const Tensor& number) {
    return number.unsafeGetTensorImpl()->is_wrapped_number() ? on_host(number) : on_host(number).clone();
  }

  static void each_new(
      const c10::FunctionSchema& schema, const Stack& results, const std::function<void(const Tensor&)>& visit) {
    for (size_t place = 0; place < results.size(); place++) {
      if (!schema.returns()[place].alias_info()) {
        each_tensor(results[place], visit);
      }
    }
  }

  const c10::OperatorHandle& op_;
  const c10::FunctionSchema& schema_;
  Stack given_;
  std::optional<c10::Device> device_;
  bool waits_ = false;
};

void compute(const c10::OperatorHandle& op, Stack* stack) {
  at::AutoDispatchBelowADInplaceOrView below;
  for (auto& result : Call(op, torch::jit::pop(*stack, op.schema().arguments().size())).run()) {
    stack->push_back(std::move(result));
  }
}

void view(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// As in CUDA, only a non-blocking copy spares the host a wait, and a copy to the host only if that is pinned.
Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  auto from = on_host(source), to = on_host(target);
  bool pinned = is_pinned((source.is_cpu() ? source : target).storage().data());
  if (source.is_cpu() && !pinned) {
    from = from.clone();
  }
  launch([from, to] { to.copy_(from); });
  if (source.is_cpu() && !non_blocking && target.numel()) {
    wait_for_device("copy to the device");
  } else if (target.is_cpu() && !(non_blocking && pinned) && target.numel()) {
    wait_for_device("copy to the host");
  }
  return target;
}

Tensor empty(
    c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
    std::optional<c10::Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_generic(
      size, device_allocator(), c10::DispatchKeySet(kKey), c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(
    c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
    std::optional<c10::Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(*device);
  return at::detail::empty_strided_generic(
      size, stride, device_allocator(), c10::DispatchKeySet(kKey), c10::dtype_or_default(dtype));
}

void resize(const c10::OperatorHandle& op, Stack* stack) {
  const auto& tensor = torch::jit::peek(*stack, 0, op.schema().arguments().size()).toTensor();
  c10::DeviceGuard guard(tensor.device());
  if (tensor.numel() && !is_idle()) {
    wait_for_device("resize_");
  }
  view(op, stack);
}

void record_stream(Tensor&, c10::Stream) {}

// `parameter.data = moved` works between the CPU and CUDA, and `Module.to` relies on it to keep each Parameter.
bool has_compatible_shallow_copy_type(const Tensor& one, const Tensor& other) {
  auto plain = [](const Tensor& t) { return t.layout() == at::kStrided && !t.is_meta(); };
  return plain(one) && plain(other);
}

} // namespace

void register_kernels() {
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", torch::CppFunction::makeFromBoxedFunction<resize>());
  library.impl("_copy_from", copy_from);
  library.impl("record_stream", record_stream);
  auto& autograd = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::AutogradPrivateUse1, "", 0);
  autograd.impl("_has_compatible_shallow_copy_type", has_compatible_shallow_copy_type);
  library.impl("_has_compatible_shallow_copy_type", has_compatible_shallow_copy_type);

  for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || name.getNamespace() != "aten" || kOwn.count(short_name(*op))) {
      continue;
    }
    bool has_kernel = op->hasKernelForDispatchKey(c10::DispatchKey::CPU) || kWhole.count(short_name(*op));
    if (has_kernel && !op->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) {
      library.impl(
          c10::toString(name).c_str(),
          kViews.count(short_name(*op)) ? torch::CppFunction::makeFromBoxedFunction<view>()
                                        : torch::CppFunction::makeFromBoxedFunction<compute>());
    }
  }
}

} // namespace simulator
