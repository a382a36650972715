// How the CPU moves weights by the fingerprint's steps.
#pragma once

#include "core/shift.h"
#include "cpu/traverse.h"

namespace srdw::SRDW_BACKEND {

// Copies `count` weights as the layers move them. The first has index `start` and lies at `from`, which may be `to`.
void shift_into(const Shift& shift, const Origin& origin, const Span& span, const char* from, int64_t start,
                int64_t count, char* to);

}  // namespace srdw::SRDW_BACKEND
