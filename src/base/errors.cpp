#include "base/errors.h"

#include <sys/resource.h>

#include <new>
#include <system_error>

namespace symfuse::detail {

void throw_formatted(ErrorCode code, fmt::string_view format, fmt::format_args args) {
  throw Error(code, fmt::vformat(format, args));
}

void fail_system(std::string_view action, int error) {
  const ErrorCode code = error == ENOMEM || error == ENOSPC ? ErrorCode::kOutOfMemory : ErrorCode::kSystem;
  rlimit files{};
  const bool has_no_descriptor = error == EMFILE && ::getrlimit(RLIMIT_NOFILE, &files) == 0;
  fail(code, "cannot {}: {}{}", action, std::generic_category().message(error),
       has_no_descriptor ? fmt::format("; the limit (ulimit -n) is {}", files.rlim_cur) : "");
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
