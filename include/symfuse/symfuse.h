#pragma once

#include "symfuse/dtype.h"
#include "symfuse/error.h"
#include "symfuse/info.h"
#include "symfuse/init.h"
#include "symfuse/moe.h"
#include "symfuse/symmetric.h"
#include "symfuse/team.h"
#include "symfuse/tensor.h"
