#include "base/errors.h"

#include <new>
#include <system_error>

namespace symfuse::detail {

void throw_formatted(ErrorCode code, fmt::string_view format, fmt::format_args args) {
  throw Error(code, fmt::vformat(format, args));
}

void fail_system(std::string_view action, int error) {
  const ErrorCode code = error == ENOMEM || error == ENOSPC ? ErrorCode::kOutOfMemory : ErrorCode::kSystem;
  fail(code, "cannot {}: {}", action, std::generic_category().message(error));
}

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {ErrorCode::kOutOfMemory, "out of memory"};
  } catch (const std::exception& error) {
    return {ErrorCode::kAborted, error.what()};
  } catch (...) {
    return {ErrorCode::kAborted, "an exception of unknown type"};
  }
}

}  // namespace symfuse::detail
