#pragma once

// The checks that layers have in common.

#include <string_view>

#include "base/arithmetic.h"
#include "symfuse/limits.h"
#include "symfuse/weight.h"

namespace symfuse::detail {

void check_width(std::string_view name, int64_t width);

/// Checks a matrix with contiguous rows.
void check_rows(std::string_view name, const ConstTensorView& view, DType type, const Dims& shape, Device device = {});

/// For a weight that holds only these `rows` of a matrix. Its groups of outputs count from its own first row, so they
/// must also be the matrix's.
void check_groups_of_slice(std::string_view name, const Weight& weight, Range rows);

/// For an operator that `user` names, and that only CPUs have.
void check_on_host(const Weight& weight, std::string_view user);

}  // namespace symfuse::detail
