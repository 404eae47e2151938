// Host memory under torch's CUDA dispatch key: allocation, views, the current device and pinning.
// All that computes or waits is in Python.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <map>
#include <mutex>

namespace {
using namespace at;
using std::optional;

constexpr DeviceIndex MOST_GPUS = 8;
DeviceIndex visible_gpus = MOST_GPUS;
thread_local DeviceIndex current = 0;

struct Gpu {
  std::atomic<int64_t> held{0}, peak{0}, limit{INT64_MAX};
  std::atomic<bool> opened{false};  // this process has a context on it
} gpus[MOST_GPUS];

// Calls an operator of the `simcuda` namespace that is written in Python.
template <class Result>
Result in_python(const char* name, DeviceIndex gpu) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Result(int64_t)>().call(gpu);
}

// ---- The current device. Each GPU has one stream, and an event stands for all that is on it.

struct Guard final : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return MOST_GPUS; }  // autograd asks once, for its threads
  Device getDevice() const override { return Device(kCUDA, current); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    TORCH_CHECK(device.index() < visible_gpus, "CUDA error: invalid device ordinal");
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  c10::Stream getStream(Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  c10::Stream getDefaultStream(Device device) const override { return getStream(device); }
  c10::Stream getNewStream(Device device, int) const override { return getStream(device); }
  c10::Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  bool queryStream(const c10::Stream& stream) const override {
    return in_python<bool>("simcuda::is_idle", stream.device_index());
  }
  void synchronizeStream(const c10::Stream& stream) const override { synchronizeDevice(stream.device_index()); }
  void synchronizeDevice(DeviceIndex gpu) const override { in_python<void>("simcuda::synchronize", gpu); }

  void record(void** event, const c10::Stream& stream, DeviceIndex, c10::EventFlag) const override {
    *event = &gpus[stream.device_index()];
  }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void* event) const override {
    return !event || in_python<bool>("simcuda::is_idle", static_cast<Gpu*>(event) - gpus);
  }
  void synchronizeEvent(void* event) const override {
    if (event) synchronizeDevice(static_cast<Gpu*>(event) - gpus);
  }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// ---- Memory

// Host memory that counts as a GPU's for as long as it lives.
struct Block {
  Storage memory;
  Gpu& gpu;
  int64_t size;

  Block(Storage host, DeviceIndex index) : memory(std::move(host)), gpu(gpus[index]), size(memory.nbytes()) {
    TORCH_CHECK_WITH(
        OutOfMemoryError, size <= gpu.limit - gpu.held,
        "CUDA out of memory. Tried to allocate ", size, " bytes on GPU ", int(index), ".");
    gpu.opened = gpu.opened || size > 0;
    gpu.peak = std::max(gpu.peak.load(), gpu.held += size);
  }
  ~Block() { gpu.held -= size; }
};

void free_block(void* block) { delete static_cast<Block*>(block); }

DataPtr held_by_gpu(const Storage& host, DeviceIndex gpu) {
  return {host.mutable_data(), new Block(host, gpu), free_block, Device(kCUDA, gpu)};
}

struct GpuAllocator final : Allocator {
  DataPtr allocate(size_t size) override {
    return held_by_gpu(Storage(Storage::use_byte_size_t(), size, c10::GetAllocator(kCPU)), current);
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} gpu_allocator;

struct PinnedAllocator final : Allocator {
  static inline std::mutex lock;
  static inline auto& sizes = *new std::map<const char*, size_t>;  // by address; tensors may outlive statics

  DataPtr allocate(size_t size) override {
    // Pinning needs a context: any that exists, or else a new one on the current GPU.
    if (std::none_of(gpus, gpus + MOST_GPUS, [](Gpu& gpu) { return gpu.opened.load(); })) gpus[current].opened = true;
    void* start = c10::alloc_cpu(size);
    std::lock_guard guard(lock);
    sizes[static_cast<char*>(start)] = size;
    return {start, start, &free, Device(kCPU)};
  }
  static void free(void* start) {
    std::lock_guard guard(lock);
    sizes.erase(static_cast<char*>(start));
    c10::free_cpu(start);
  }
  static bool holds(const char* address) {
    std::lock_guard guard(lock);
    auto next = sizes.upper_bound(address);
    return next != sizes.begin() && address < std::prev(next)->first + std::prev(next)->second;
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} pinned_allocator;

// ---- One piece of memory, seen from the other side

Tensor laid_out_as(const Tensor& model, DataPtr memory, Allocator* allocator, DispatchKey key) {
  Storage storage(Storage::use_byte_size_t(), model.storage().nbytes(), std::move(memory), allocator, true);
  Tensor tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

Tensor on_host(const Tensor& tensor) {
  // It keeps the bytes alive, and not the GPU's claim on them: a GPU frees memory that queued kernels still use.
  auto* block = tensor.storage().data_ptr().cast_context<Block>(free_block);
  auto* memory = new Storage(block ? block->memory : tensor.storage());  // a tensor from `from_blob` has no block
  DataPtr pointer(memory->mutable_data(), memory, [](void* kept) { delete static_cast<Storage*>(kept); }, Device(kCPU));
  return laid_out_as(tensor, std::move(pointer), c10::GetAllocator(kCPU), DispatchKey::CPU);
}

Tensor on_gpu(const Tensor& tensor, int64_t gpu) {
  return laid_out_as(tensor, held_by_gpu(tensor.storage(), gpu), &gpu_allocator, DispatchKey::CUDA);
}

// ---- The operators that make tensors or change their shape

Tensor empty(
    IntArrayRef sizes, optional<ScalarType> dtype, optional<Layout>, optional<Device> device, optional<bool>,
    optional<MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(
      sizes, &gpu_allocator, DispatchKeySet(DispatchKey::CUDA), c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(
    IntArrayRef sizes, IntArrayRef strides, optional<ScalarType> dtype, optional<Layout>, optional<Device> device,
    optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(
      sizes, strides, &gpu_allocator, DispatchKeySet(DispatchKey::CUDA), c10::dtype_or_default(dtype));
}

void grow_storage(const Tensor& tensor) {
  const Storage& storage = tensor.storage();
  size_t needed =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (needed <= storage.nbytes()) return;
  c10::DeviceGuard guard(tensor.device());
  DataPtr larger = gpu_allocator.allocate(needed);
  if (storage.nbytes()) gpu_allocator.copy_data(larger.get(), storage.data(), storage.nbytes());
  storage.set_data_ptr_noswap(std::move(larger));
  storage.set_nbytes(needed);
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<MemoryFormat> format) {
  if (tensor.sizes() != sizes) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  grow_storage(tensor);
  return tensor;
}

Tensor& set_part(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  TORCH_CHECK(storage.device() == tensor.device(), "Attempted to set the storage of a tensor on another device");
  TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  if (strides.size() == sizes.size()) {
    impl->set_sizes_and_strides(sizes, strides);
  } else {
    impl->set_sizes_contiguous(sizes);
  }
  grow_storage(tensor);
  return tensor;
}

Tensor& set_whole(Tensor& tensor, Storage storage) {
  return set_part(tensor, storage, 0, {int64_t(storage.nbytes() / tensor.itemsize())}, {});
}

Tensor& set_like(Tensor& tensor, const Tensor& source) {
  return set_part(tensor, source.storage(), source.storage_offset(), source.sizes(), source.strides());
}

// ---- What torch asks of a CUDA build

struct Hooks final : CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return visible_gpus > 0; }
  bool hasCUDA() const override { return visible_gpus > 0; }
  bool hasPrimaryContext(DeviceIndex gpu) const override { return gpus[gpu].opened; }
  DeviceIndex deviceCount() const override { return visible_gpus; }
  DeviceIndex getCurrentDevice() const override { return current; }
  Generator getNewGenerator(DeviceIndex) const override { return at::detail::createCPUGenerator(); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* address) const override {
    return PinnedAllocator::holds(static_cast<const char*>(address));
  }
};
static_assert(sizeof(Hooks) == sizeof(CUDAHooksInterface));
}  // namespace

TORCH_LIBRARY(simcuda, m) {
  c10::SetAllocator(kCUDA, &gpu_allocator, 1);
  // torch has made its empty hooks by now, and never looks for others, so they are overwritten in place.
  new (const_cast<CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;

  m.def("on_host", on_host);
  m.def("on_gpu", on_gpu);
  m.def("set_visible", [](int64_t count) { visible_gpus = count; });
  m.def("current", [] { return int64_t(current); });
  m.def("select", [](int64_t gpu) { Guard().exchangeDevice(Device(kCUDA, gpu)); });
  m.def("open", [](int64_t gpu) { gpus[gpu].opened = true; });
  m.def("is_open", [](int64_t gpu) { return gpus[gpu].opened.load(); });
  m.def("held", [](int64_t gpu) { return gpus[gpu].held.load(); });
  m.def("peak", [](int64_t gpu) { return gpus[gpu].peak.load(); });
  m.def("reset_peak", [](int64_t gpu) { gpus[gpu].peak = gpus[gpu].held.load(); });
  m.def("set_limit", [](int64_t gpu, int64_t size) { gpus[gpu].limit = size; });
  m.def("resize_storage", [](Storage storage, int64_t size) {  // the values are lost
    storage.set_data_ptr_noswap(held_by_gpu(
        Storage(Storage::use_byte_size_t(), size, c10::GetAllocator(kCPU)), storage.device().index()));
    storage.set_nbytes(size);
  });
  m.def("is_idle(int gpu) -> bool");
  m.def("synchronize(int gpu) -> ()");
}

TORCH_LIBRARY_IMPL(simcuda, Conjugate, m) { m.impl("on_host", torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(simcuda, Negative, m) { m.impl("on_host", torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", ::empty);
  m.impl("empty_strided", ::empty_strided);
  m.impl("resize_", ::resize);
  m.impl("set_.source_Storage_storage_offset", set_part);
  m.impl("set_.source_Storage", set_whole);
  m.impl("set_.source_Tensor", set_like);
  m.impl("is_set_to", at::native::is_set_to);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("unfold", at::native::unfold);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
}
