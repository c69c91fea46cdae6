// A "cuda" device for a CPU build of torch: host memory and CPU kernels, under CUDA's rules.

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <mutex>
#include <set>

using namespace at;

namespace {

constexpr DeviceIndex DEVICES = 4;
constexpr int NOT_A_NUMBER = 0xFF;  // in every floating-point type

thread_local DeviceIndex device_in_use = 0;
thread_local StreamId current_streams[DEVICES] = {};

// The simulator's own copies are not the program's, so they are not reported.
thread_local int unseen_depth = 0;

struct Unseen {
  Unseen() { unseen_depth++; }
  ~Unseen() { unseen_depth--; }
};

// The host's waits

bool (*report_wait)(const char*) = nullptr;  // returns whether waiting is forbidden
void (*report_pageable_copy)(size_t) = nullptr;

struct LateCopy {
  Tensor target, values;
};

// Never freed, since threads may outlive the static objects.
std::mutex& late_lock = *new std::mutex;
auto& late_copies = *new std::vector<LateCopy>;

void wait_for_device(const char* reason) {
  if (unseen_depth) return;
  std::vector<LateCopy> arrived;
  {
    std::lock_guard<std::mutex> guard(late_lock);
    arrived.swap(late_copies);
  }
  for (auto& copy : arrived) std::memcpy(copy.target.data_ptr(), copy.values.data_ptr(), copy.target.nbytes());
  TORCH_CHECK(!report_wait(reason), "called a synchronizing CUDA operation: ", reason);
}

// Memory

struct DeviceAllocator : Allocator {
  DataPtr allocate(size_t nbytes) override {
    void* data = nbytes ? std::memset(c10::alloc_cpu(nbytes), NOT_A_NUMBER, nbytes) : nullptr;
    return {data, data, c10::free_cpu, Device(kCUDA, device_in_use)};
  }
  void copy_data(void* to, const void* from, size_t nbytes) const override { std::memcpy(to, from, nbytes); }
} device_allocator;

std::mutex& pinned_lock = *new std::mutex;
auto& pinned_sizes = *new std::map<const char*, size_t>;

struct PinnedAllocator : DeviceAllocator {
  DataPtr allocate(size_t nbytes) override {
    auto* data = static_cast<char*>(c10::alloc_cpu(nbytes + 1));
    std::lock_guard<std::mutex> guard(pinned_lock);
    pinned_sizes[data] = nbytes;
    return {data, data, free_pinned, Device(kCPU)};
  }
  static void free_pinned(void* data) {
    std::lock_guard<std::mutex> guard(pinned_lock);
    pinned_sizes.erase(static_cast<char*>(data));
    c10::free_cpu(data);
  }
} pinned_allocator;

bool is_pinned_address(const void* data) {
  auto* address = static_cast<const char*>(data);
  std::lock_guard<std::mutex> guard(pinned_lock);
  auto after = pinned_sizes.upper_bound(address);
  if (after == pinned_sizes.begin()) return false;
  auto [start, nbytes] = *std::prev(after);
  return address <= start + nbytes;
}

// A CPU tensor on the same memory.
Tensor on_host(const Tensor& tensor) {
  void* data = tensor.numel() ? tensor.data_ptr() : &device_in_use;
  auto alias = from_blob(data, tensor.sizes(), tensor.strides(), tensor.options().device(kCPU));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

void grow_storage(const Tensor& tensor) {
  auto& storage = tensor.storage();
  auto needed =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (!tensor.numel() || needed <= storage.nbytes()) return;
  c10::DeviceGuard guard(tensor.device());
  auto larger = device_allocator.allocate(needed);
  if (storage.nbytes()) std::memcpy(larger.get(), storage.data(), storage.nbytes());
  storage.set_data_ptr_noswap(std::move(larger));
  storage.set_nbytes(needed);
}

// Devices and streams. All work is done as it is launched, so streams and events only have to exist.

struct GuardImpl : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return Device(kCUDA, device_in_use); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) device_in_use = device.index();
  }
  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override {
    auto index = device.has_index() ? device.index() : device_in_use;
    return Stream(Stream::UNSAFE, Device(kCUDA, index), current_streams[index]);
  }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getNewStream(Device device, int) const override {
    static StreamId last = 0;
    return Stream(Stream::UNSAFE, device, ++last);
  }
  Stream exchangeStream(Stream stream) const override {
    auto before = getStream(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return before;
  }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override { wait_for_device("event"); }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override { wait_for_device("stream"); }
};

// Kernels

const c10::DispatchKeySet CUDA_KEY(c10::DispatchKey::CUDA);

Tensor new_tensor(IntArrayRef sizes, std::optional<ScalarType> dtype, std::optional<Layout>,
                  std::optional<Device> device, std::optional<bool>, std::optional<MemoryFormat> format) {
  c10::DeviceGuard guard(device.value_or(Device(kCUDA)));
  return at::detail::empty_generic(sizes, &device_allocator, CUDA_KEY, c10::dtype_or_default(dtype), format);
}

Tensor new_strided(IntArrayRef sizes, IntArrayRef strides, std::optional<ScalarType> dtype, std::optional<Layout>,
                   std::optional<Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(device.value_or(Device(kCUDA)));
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator, CUDA_KEY, c10::dtype_or_default(dtype));
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, std::optional<MemoryFormat> format) {
  if (tensor.sizes() != sizes) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    grow_storage(tensor);
  }
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  if (strides.data()) {
    impl->set_sizes_and_strides(sizes, strides);
  } else {
    impl->set_sizes_contiguous(sizes);
  }
  grow_storage(tensor);
  return tensor;
}

Tensor& copy_values(Tensor& to, const Tensor& from, bool non_blocking) {
  if (!to.numel()) return to;
  bool crosses = to.is_cpu() != from.is_cpu() && !unseen_depth;
  if (crosses && !non_blocking) wait_for_device(to.is_cpu() ? "a copy to the host" : "a copy to the device");
  if (crosses && !is_pinned_address((to.is_cpu() ? to : from).data_ptr())) report_pageable_copy(to.nbytes());

  c10::InferenceMode untracked;
  auto target = on_host(to);
  target.copy_(on_host(from));
  if (crosses && non_blocking && to.is_cpu() && to.is_contiguous()) {  // it arrives at the host's next wait
    std::lock_guard<std::mutex> guard(late_lock);
    late_copies.push_back({to, target.clone()});
    std::memset(to.data_ptr(), NOT_A_NUMBER, to.nbytes());
  }
  return to;
}

Tensor resize_and_copy(const Tensor& from, const Tensor& to) {
  Tensor target = to.is_cpu() ? to.resize_(from.sizes()) : resize(to, from.sizes(), {});
  return copy_values(target, from, false);
}

Scalar read_item(const Tensor& tensor) {
  wait_for_device("item");
  return on_host(tensor).item();
}

// The size or the value of their result depends on the data.
const std::set<std::string> WAITING_OPERATORS = {
    "aten::nonzero",       "aten::_unique2", "aten::unique_dim", "aten::unique_consecutive",
    "aten::masked_select", "aten::bincount", "aten::equal",      "aten::repeat_interleave"};

// Any other operator is checked as CUDA would check it, and then runs on the CPU.
void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  bool takes_indices = name == "aten::index" || name == "aten::_index_put_impl_";
  bool waits = WAITING_OPERATORS.count(name);
  std::optional<Device> device;

  auto check_device = [&](const Tensor& tensor) {
    bool is_number = tensor.defined() && tensor.is_cpu() && tensor.dim() == 0;
    if (!tensor.defined() || is_number || unseen_depth) return;
    TORCH_CHECK(!device || *device == tensor.device(), "Expected all tensors to be on the same device, but found ",
                *device, " and ", tensor.device(), " in ", name);
    device = tensor.device();
  };

  for (auto& argument : torch::jit::last(stack, op.schema().arguments().size())) {
    if (argument.isTensor()) check_device(argument.toTensor());
    if (!argument.isList()) continue;
    for (const auto& element : argument.toListRef()) {
      if (!element.isTensor() || !element.toTensor().defined()) continue;
      const auto& tensor = element.toTensor();
      if (takes_indices) {
        waits |= tensor.scalar_type() == kBool || tensor.is_cpu();  // a mask is counted, and host indices are copied
      } else {
        check_device(tensor);
      }
    }
  }
  if (waits) wait_for_device(name.c_str());
  if (name == "aten::where" && device) {  // it takes a number from the host, but copies it over first
    for (auto argument = stack->end() - op.schema().arguments().size(); argument != stack->end(); ++argument) {
      if (argument->isTensor() && argument->toTensor().is_cpu()) *argument = argument->toTensor().to(*device);
    }
  }
  Unseen unseen;
  native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

}  // namespace

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return DEVICES; }
  DeviceIndex getCurrentDevice() const override { return device_in_use; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return is_pinned_address(data); }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

REGISTER_ALLOCATOR(kCUDA, &device_allocator)
C10_REGISTER_GUARD_IMPL(CUDA, GuardImpl);

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", new_tensor);
  library.impl("empty_strided", new_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(native::set_));
  library.impl("copy_", copy_values);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("_local_scalar_dense", read_item);
  // Views only change sizes and strides, on any device.
  library.impl("as_strided", native::as_strided_tensorimpl);
  library.impl("view", native::view);
  library.impl("unfold", native::unfold);
  library.impl("_reshape_alias", native::_reshape_alias);
  library.impl("view_as_real", native::view_as_real);
  library.impl("view_as_complex", native::view_as_complex);
}

// What cuda.py calls.
extern "C" {
void set_reporters(bool (*wait)(const char*), void (*pageable_copy)(size_t)) {
  report_wait = wait;
  report_pageable_copy = pageable_copy;
}
int device_count() { return DEVICES; }
int get_device() { return device_in_use; }
void set_device(int index) { device_in_use = index; }
void change_unseen_depth(int change) { unseen_depth += change; }
}
