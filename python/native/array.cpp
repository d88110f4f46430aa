// Both libraries describe an array in a C structure, at a few percent of the cost of their `__dlpack__` methods.

#include "array.h"

#include <nanobind/ndarray.h>

#include <functional>
#include <memory>
#include <numeric>

namespace symfuse::python {
namespace {

/// What NumPy's `__array_struct__` points to.
struct ArrayInterface {
  static constexpr int kAligned = 0x100;
  static constexpr int kNativeOrder = 0x200;
  static constexpr int kWritable = 0x400;

  int two;
  int rank;
  char kind;
  int item_size;
  int flags;
  const std::intptr_t* shape;
  const std::intptr_t* strides;  ///< In bytes.
  void* data;
};

/// DLPack's `DLManagedTensorVersioned`.
struct ManagedTensor {
  std::uint32_t major_version = 1;
  std::uint32_t minor_version = 0;
  void* context = nullptr;
  void (*deleter)(ManagedTensor* self) = nullptr;
  std::uint64_t flags = 0;
  nb::dlpack::dltensor tensor;
};

/// DLPack's table of functions, which a tensor type offers as `__dlpack_c_exchange_api__`.
struct ExchangeApi {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const ExchangeApi* older;
  void* allocate;
  void* from_object;
  int (*to_object)(ManagedTensor* managed, void** object);
  int (*describe)(void* object, nb::dlpack::dltensor* tensor);
  int (*current_stream)(std::int32_t device_type, std::int32_t device_id, void** stream);
};

// NumPy's letter for a kind of element, or 'B' for bfloat16: in the order of `DType`, and by DLPack's code.
constexpr std::string_view kKinds = "ffBfiuiuiuiu";
constexpr std::string_view kDlpackKinds = "iuf?B";
const std::initializer_list<const char*> kTypeNames = {"float32", "float16", "bfloat16", "float64", "int8",  "uint8",
                                                       "int16",   "uint16",  "int32",    "uint32",  "int64", "uint64"};

char kind_of(DType type) { return kKinds[static_cast<std::size_t>(type)]; }

nb::object helper(const char* name) { return nb::module_::import_("symfuse._arrays").attr(name); }

std::string spell(nb::handle object, const char* attribute) {
  const nb::object value = object.attr(attribute);
  return nb::str(nb::handle(value)).c_str();
}

/// For names and types that are looked up once, and have to outlast every destructor.
nb::handle keep(nb::object object) { return object.release(); }
nb::handle intern(const char* name) { return PyUnicode_InternFromString(name); }

/// The parts of PyTorch that every call needs. They are looked up when the first tensor arrives.
struct Torch {
  nb::handle tensor;
  nb::handle parameter;
  nb::handle is_grad_enabled;
  const ExchangeApi* api = nullptr;
} torch;

void find_torch() {
  const nb::module_ module = nb::module_::import_("torch");
  const nb::object capsule = nb::getattr(module.attr("Tensor"), "__dlpack_c_exchange_api__", nb::none());
  const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  PyErr_Clear();
  while (api != nullptr && api->major_version != 1) api = api->older;
  if (api == nullptr || api->describe == nullptr) reject("PyTorch", module.attr("__version__"), "2.11 or newer");
  torch = {keep(module.attr("Tensor")), keep(module.attr("nn").attr("Parameter")), keep(module.attr("is_grad_enabled")),
           api};
  nb::module_::import_("symfuse._threads").attr("share_with_torch")();
}

bool is_numpy(nb::handle object) {
  static nb::handle ndarray;  // Not initialized in place: an import may give up the GIL.
  if (!ndarray.is_valid()) ndarray = keep(nb::module_::import_("numpy").attr("ndarray"));
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(ndarray.ptr())) != 0;
}

DType element_type(const char* name, nb::handle object, char kind, int size) {
  for (std::size_t index = 0; index < kKinds.size(); ++index) {
    if (const auto type = static_cast<DType>(index); kKinds[index] == kind && size_of(type) == size) return type;
  }
  throw BadArgument("{} is {}, expected integers or real floats of 8 to 64 bits", name, spell(object, "dtype"));
}

bool is_numpy_bfloat16(nb::handle object) {
  static const nb::handle kDType = intern("dtype");
  static const nb::handle kType = intern("type");
  static nb::handle known;
  const nb::object scalar = object.attr(kDType).attr(kType);
  if (!scalar.is(known) && scalar.attr("__name__").equal(nb::str("bfloat16"))) known = keep(scalar);
  return scalar.is(known);
}

Dims dims(const char* name, const int64_t* values, int rank) {
  if (rank > Dims::kMaxRank) throw BadArgument("{} has {} axes, and the limit is {}", name, rank, Dims::kMaxRank);
  return Dims(std::span(values, rank));
}

nb::list to_list(const Dims& shape) {
  nb::list sizes;
  for (const int64_t size : shape) sizes.append(size);
  return sizes;
}

nb::object new_numpy(const TensorView& like) {
  static nb::handle empty;
  static nb::handle dtypes[kKinds.size()];
  const auto index = static_cast<std::size_t>(like.dtype());
  if (!empty.is_valid()) empty = keep(nb::module_::import_("numpy").attr("empty"));
  if (!dtypes[index].is_valid()) dtypes[index] = keep(helper("numpy_dtype")(kTypeNames.begin()[index]));
  return empty(to_list(like.shape()), dtypes[index]);
}

/// One block for the description and the elements, which are aligned as PyTorch's own are.
ManagedTensor* allocate_on_host(const nb::dlpack::dltensor& wanted) {
  constexpr std::size_t kAlignment = 64;
  std::size_t bytes = wanted.dtype.bits / 8;
  for (int axis = 0; axis < wanted.ndim; ++axis) {
    if (__builtin_mul_overflow(bytes, wanted.shape[axis], &bytes) || bytes > INT64_MAX) throw std::bad_alloc();
  }
  std::size_t room = bytes + kAlignment;
  auto* managed = new (::operator new(sizeof(ManagedTensor) + room))
      ManagedTensor{.deleter = [](ManagedTensor* self) { ::operator delete(self); }, .tensor = wanted};
  void* rest = managed + 1;
  managed->tensor.data = std::align(kAlignment, bytes, rest, room);
  return managed;
}

/// Through DLPack, in a fraction of the time that `new_empty` takes.
nb::object new_torch_on_host(const TensorView& like) {
  Dims shape = like.shape();  // PyTorch copies both.
  Dims strides = like.strides();
  const auto code = static_cast<std::uint8_t>(kDlpackKinds.find(kind_of(like.dtype())));
  ManagedTensor* managed = allocate_on_host({.device = {nb::device::cpu::value, 0},
                                             .ndim = shape.rank(),
                                             .dtype = {code, static_cast<std::uint8_t>(8 * size_of(like.dtype())), 1},
                                             .shape = &shape[0],
                                             .strides = &strides[0]});
  void* tensor = nullptr;
  if (torch.api->to_object(managed, &tensor) != 0) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(tensor));
}

/// From PyTorch's own allocator. `record_stream` ignores a tensor that came through DLPack, so its memory could be
/// reused while another stream still reads it.
nb::object new_torch_beside(nb::handle tensor, const TensorView& like) {
  const nb::object type = nb::module_::import_("torch").attr(kTypeNames.begin()[static_cast<int>(like.dtype())]);
  return tensor.attr("new_empty")(to_list(like.shape()), nb::arg("dtype") = type);
}

int64_t product(const int64_t* first, const int64_t* last) {
  return std::accumulate(first, last, int64_t{1}, std::multiplies());
}

/// The one stride that walks axes [0, end) in order, if there is one.
std::optional<int64_t> merged_stride(const TensorView& view, int end) {
  std::optional<int64_t> stride;
  for (int64_t span = 1; end-- > 0; span *= view.size(end)) {
    if (view.size(end) == 1) continue;
    if (stride && view.stride(end) != *stride * span) return std::nullopt;
    if (!stride) stride = view.stride(end);
  }
  return stride.value_or(1);
}

std::string to_string(const Dims& shape) {
  std::string list;
  for (const int64_t size : shape) list += fmt::format("{}{}", list.empty() ? "" : ", ", size);
  return fmt::format("[{}]", list);
}

}  // namespace

Array::Array(const char* name, nb::handle object, Role role) : name_(name), object_(nb::borrow(object)), role_(role) {
  read();
  for (int axis = 0; role == kOutput && axis < view_.rank(); ++axis) {
    if (view_.stride(axis) == 0 && view_.size(axis) > 1 && count() > 0) {
      throw BadArgument("{} is expanded along axis {}, so it cannot be written", name, axis);
    }
  }
}

Array Array::optional(const char* name, nb::handle object, Role role) {
  return object.is_none() ? Array() : Array(name, object, role);
}

Array Array::result(nb::handle out, const std::optional<Dims>& shape, std::optional<DType> type) const {
  if (!out.is_none()) return {"out", out, kOutput};
  const TensorView wanted =
      TensorView(nullptr, type.value_or(view_.dtype()), shape.value_or(view_.shape())).on(view_.device());
  Array made;
  made.name_ = "out";
  made.role_ = kOutput;
  if (is_numpy(object_)) {
    made.object_ = new_numpy(wanted);
    made.read_numpy();
  } else {
    made.object_ = wanted.device().is_cpu() ? new_torch_on_host(wanted) : new_torch_beside(object_, wanted);
    made.describe_torch();
  }
  return made;
}

void Array::read() { is_numpy(object()) ? read_numpy() : read_torch(); }

void Array::read_numpy() {
  static const nb::handle kStruct = intern("__array_struct__");
  const nb::object capsule = object().attr(kStruct);
  const auto& array = *static_cast<const ArrayInterface*>(PyCapsule_GetPointer(capsule.ptr(), nullptr));
  const char kind = array.kind == 'V' && is_numpy_bfloat16(object()) ? 'B' : array.kind;
  const DType type = element_type(name_, object(), kind, array.item_size);
  if (role_ == kOutput && (array.flags & ArrayInterface::kWritable) == 0) throw BadArgument("{} is read-only", name_);

  constexpr int kUsable = ArrayInterface::kAligned | ArrayInterface::kNativeOrder;
  if ((array.flags & kUsable) != kUsable) return take_copy();
  Dims strides = dims(name_, array.strides, array.rank);
  for (int axis = 0; axis < array.rank; ++axis) strides[axis] /= array.item_size;
  view_ = TensorView(array.data, type, dims(name_, array.shape, array.rank), strides);
}

void Array::read_torch() {
  static const nb::handle kRequiresGrad = intern("requires_grad");
  static const nb::handle kIsNegated = intern("is_neg");
  const nb::handle tensor = object();
  if (!tensor.type().is(torch.tensor) && !tensor.type().is(torch.parameter)) helper("check_plain")(name_, tensor);
  if (torch.api == nullptr) find_torch();
  describe_torch();
  if (const char kind = kind_of(view_.dtype()); kind == 'i' || kind == 'u') return;
  if (role_ != kWeight && tensor.attr(kRequiresGrad).is(Py_True) && torch.is_grad_enabled().is(Py_True)) {
    helper("refuse_gradient")(name_);
  }
  // Such a tensor's memory holds the opposite of its values.
  if (tensor.attr(kIsNegated)().is(Py_True)) take_copy();
}

void Array::describe_torch() {
  const nb::handle tensor = object();
  nb::dlpack::dltensor array;
  const bool described = torch.api->describe(tensor.ptr(), &array) == 0;
  const bool on_gpu = array.device.device_type == nb::device::cuda::value;
  if (!described || !(on_gpu || array.device.device_type == nb::device::cpu::value)) {
    PyErr_Clear();
    throw BadArgument("{} is a {} tensor on {}, expected a dense one on the CPU or a CUDA device", name_,
                      spell(tensor, "layout"), spell(tensor, "device"));
  }
  const char kind = array.dtype.code < kDlpackKinds.size() ? kDlpackKinds[array.dtype.code] : '?';
  const DType type = element_type(name_, tensor, kind, array.dtype.bits / 8);

  view_ = TensorView(static_cast<std::byte*>(array.data) + array.byte_offset, type,
                     dims(name_, array.shape, array.ndim), dims(name_, array.strides, array.ndim));
  if (on_gpu) view_ = view_.on(Device::cuda(array.device.device_id));
}

void Array::take_copy() {
  copy_ = helper("contiguous_copy")(object_);
  read();
}

nb::object Array::finish() const {
  if (role_ == kOutput && copy_.is_valid()) helper("assign")(object_, copy_);
  return object_;
}

int64_t Array::count() const { return product(view_.shape().begin(), view_.shape().end()); }

std::span<const int64_t> Array::row_shape() const {
  return {view_.shape().begin() + std::min(view_.rank(), 1), view_.shape().end()};
}

int64_t Array::count_per_row() const { return product(row_shape().data(), view_.shape().end()); }

bool Array::is_contiguous() const { return merged_stride(view_, view_.rank()) == 1 || count() == 0; }

Stream Array::stream() const {
  void* stream = nullptr;
  const Device device = view_.device();
  if (!device.is_cpu() && torch.api->current_stream(nb::device::cuda::value, device.index, &stream) != 0) {
    throw nb::python_error();
  }
  return static_cast<CUstream_st*>(stream);
}

TensorView Array::reshaped(const Dims& shape, const Dims& strides) const {
  return TensorView(view_.data(), view_.dtype(), shape, strides).on(view_.device());
}

TensorView Array::flat() {
  if (!object_.is_valid()) return {};
  if (!is_contiguous()) take_copy();
  return reshaped({count()}, {1});
}

std::span<std::byte> Array::bytes() {
  const TensorView all = flat();
  return {static_cast<std::byte*>(all.data()), static_cast<std::size_t>(all.size(0) * size_of(all.dtype()))};
}

TensorView Array::matrix() {
  if (!object_.is_valid()) return {};
  if (view_.rank() == 0) throw BadArgument("{} has no axes, expected one or more", name_);
  const int last = view_.rank() - 1;
  const int64_t rows = product(view_.shape().begin(), view_.shape().begin() + last);
  const int64_t columns = view_.size(last);
  if (rows == 0 || columns == 0) return reshaped({rows, columns}, {columns, 1});
  if (!merged_stride(view_, last)) take_copy();
  return reshaped({rows, columns}, {rows == 1 ? columns : *merged_stride(view_, last), view_.stride(last)});
}

TensorView Array::rows() {
  const TensorView view = matrix();
  if (view.stride(1) == 1 || view.size(1) <= 1) return view;
  take_copy();
  return matrix();
}

void check_batch(const Array& first, const Array& second) {
  const Dims& a = first.view().shape();
  const Dims& b = second.view().shape();
  if (a.rank() != b.rank() || a.rank() < 3 || std::equal(a.begin(), a.end() - 1, b.begin())) return;
  throw BadArgument("{} has shape {} and {} has {}, expected the same batch axes", first.name(), to_string(a),
                    second.name(), to_string(b));
}

nb::object wrap(void* data, int64_t bytes, Device device, nb::handle owner) {
  const auto size = static_cast<std::size_t>(bytes);
  if (device.is_cpu()) return nb::ndarray<nb::numpy, std::uint8_t>(data, {size}, owner).cast(nb::rv_policy::reference);
  return nb::ndarray<nb::pytorch, std::uint8_t>(data, {size}, owner, {}, nb::dtype<std::uint8_t>(),
                                                nb::device::cuda::value, device.index)
      .cast(nb::rv_policy::reference);
}

Dims with_last(Dims shape, int64_t last) {
  shape[shape.rank() - 1] = last;
  return shape;
}

Dims with_first(Dims shape, int64_t first) {
  if (shape.rank() == 0) return {first};
  shape[0] = first;
  return shape;
}

std::vector<int64_t> row_counts(const char* name, nb::handle counts, int pes) {
  if (counts.is_none()) return {};
  std::vector<int64_t> rows = integers(name, counts);
  const auto is_odd = [](int64_t count) { return count < 0 || count > INT64_MAX / kMaxPes; };
  if (std::ssize(rows) != pes || std::any_of(rows.begin(), rows.end(), is_odd)) {
    reject(name, counts, fmt::format("{} numbers of rows, one for each PE", pes));
  }
  return rows;
}

int64_t total_rows(int64_t rows, const std::vector<int64_t>& counts, int pes) {
  return counts.empty() ? rows * pes : std::reduce(counts.begin(), counts.end());
}

DType dtype(std::string_view name, nb::handle value) { return choice<DType>(name, value, kTypeNames); }

}  // namespace symfuse::python
