// The module itself: scalar arguments, errors, signals, and facts about the machine.

#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>

#include "binding.h"

namespace symfuse::python {
namespace {

thread_local bool is_unlocked = false;
nb::handle signal_module;

/// Only the main thread runs handlers. A wait in a destructor has the GIL, and nowhere to raise.
bool may_take_signals() { return is_unlocked && ::syscall(SYS_gettid) == ::getpid(); }

const char* name_of(ErrorCode code) {
  switch (code) {
    case ErrorCode::kInvalidArgument:
      return "InvalidArgumentError";
    case ErrorCode::kMismatch:
      return "MismatchError";
    case ErrorCode::kOutOfMemory:
      return "OutOfMemoryError";
    case ErrorCode::kTimeout:
      return "TimeoutError";
    case ErrorCode::kPeerLost:
      return "PeerLostError";
    case ErrorCode::kAborted:
    case ErrorCode::kInterrupted:
      return "AbortedError";
    case ErrorCode::kClosed:
      return "ClosedError";
    default:
      return "Error";
  }
}

void set_error(const char* maker, std::string_view message, std::optional<int> pe) {
  // A message that was cut to fit an exchange may end inside a character.
  const auto words =
      nb::steal(PyUnicode_DecodeUTF8(message.data(), static_cast<Py_ssize_t>(message.size()), "replace"));
  const nb::object make = nb::module_::import_("symfuse._errors").attr(maker);
  const nb::object error = pe ? make(words, *pe) : make(words);
  PyErr_SetObject(error.type().ptr(), error.ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const BadArgument& error) {
    set_error("bad_argument", error.what(), std::nullopt);
  } catch (const Error& error) {
    if (PyErr_Occurred() == nullptr) set_error(name_of(error.code()), error.what(), error.pe());
  }
}

nb::object or_none(const auto& value) { return value ? nb::cast(*value) : nb::none(); }

nb::list list_settings() {
  nb::list rows;
  for (const Setting& setting : settings()) {
    const nb::object value = setting.value ? nb::object(nb::bytes(setting.value->c_str())) : nb::none();
    rows.append(nb::make_tuple(setting.name.c_str(), setting.fallback.c_str(), setting.description.c_str(), value));
  }
  return rows;
}

nb::object launcher() {
  const std::optional<Launch> launch = current_launch();
  return launch ? nb::object(nb::str(launch->launcher.c_str())) : nb::none();
}

nb::tuple describe_machine(nb::handle pes) {
  const MachineInfo info = machine_info(integer<int>("pes", pes));
  nb::list isas;
  for (const std::string& isa : info.isas) isas.append(isa.c_str());
  nb::list shares;
  for (const CoreShare& share : info.shares) {
    shares.append(nb::make_tuple(share.cpus.c_str(), share.numa_nodes.c_str(), share.threads));
  }
  return nb::make_tuple(info.cpu_model.c_str(), info.numa_nodes, info.l3_caches, info.cores, info.hardware_threads,
                        or_none(info.cpu_quota), info.available_bytes, info.isa.c_str(), isas, shares,
                        info.recommended_pes);
}

}  // namespace

void reject(std::string_view name, nb::handle value, std::string_view expected) {
  const nb::str brief(nb::module_::import_("reprlib").attr("repr")(value));
  throw BadArgument("{} is {}, expected {}", name, brief.c_str(), expected);
}

double real(std::string_view name, nb::handle value) {
  if (double result = 0; nb::try_cast(value, result)) return result;
  reject(name, value, "a number");
}

bool boolean(std::string_view name, nb::handle value) {
  if (value.is(Py_True) || value.is(Py_False)) return value.is(Py_True);
  if (!PyNumber_Check(value.ptr())) reject(name, value, "True or False");
  return static_cast<bool>(nb::bool_(value));
}

std::string text(std::string_view name, nb::handle value) {
  PyObject* encoded = nullptr;
  if (PyUnicode_FSConverter(value.ptr(), static_cast<void*>(&encoded)) != 0)
    return nb::steal<nb::bytes>(encoded).c_str();
  PyErr_Clear();
  reject(name, value, "a string");
}

Seconds seconds(std::string_view name, nb::handle value) {
  return Seconds(real(name, nb::hasattr(value, "total_seconds") ? value.attr("total_seconds")() : value));
}

int position(std::string_view name, nb::handle value, std::initializer_list<const char*> names) {
  for (const char* const& candidate : names) {
    if (nb::isinstance<nb::str>(value) && PyUnicode_CompareWithASCIIString(value.ptr(), candidate) == 0) {
      return static_cast<int>(&candidate - names.begin());
    }
  }
  std::string list;
  for (const char* candidate : names) list += fmt::format("{}'{}'", list.empty() ? "one of " : ", ", candidate);
  reject(name, value, list);
}

Unlocked::Unlocked() : nested_(std::exchange(is_unlocked, true)) {}
Unlocked::~Unlocked() { is_unlocked = nested_; }

bool interrupted() {
  if (!may_take_signals()) return false;
  const nb::gil_scoped_acquire lock;
  return PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
}

bool interrupted_computing() {
  if (!may_take_signals()) return false;
  const nb::gil_scoped_acquire lock;
  if (PyErr_Occurred() != nullptr) return true;
  // Not through `signal`, whose Python code would run every pending handler.
  const nb::object handler = signal_module.attr("getsignal")(SIGINT);
  if (!handler.is(signal_module.attr("default_int_handler")) || PyOS_InterruptOccurred() == 0) return false;
  PyErr_SetNone(PyExc_KeyboardInterrupt);
  return true;
}

}  // namespace symfuse::python

NB_MODULE(_core, module) {
  using namespace symfuse::python;
  nb::set_leak_warnings(false);  // A team that a global holds at exit is no leak.
  nb::register_exception_translator(translate);
  signal_module = nb::module_::import_("_signal").release();
  module.attr("version") = std::string(symfuse::version()).c_str();
  module.attr("max_pes") = symfuse::kMaxPes;
  define(module, "launcher", launcher);
  define(module, "settings", list_settings);
  define(module, "machine_info", describe_machine);
  define(module, "undo_openmp_binding", symfuse::undo_openmp_binding);
  bind_teams(module);
  bind_one_sided(module);
  bind_pins(module);
  bind_point_to_point(module);
  bind_weights(module);
  bind_placements(module);
  bind_moe(module);
  bind_grouped(module);
  bind_linear(module);
  bind_matmuls(module);
  bind_topk(module);
  bind_attention(module);
}
