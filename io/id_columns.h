#pragma once

#include "io/csv_records.h"

namespace lockstep::io {

// Whether a column only names or counts the rows, as far as its name and first cells show. In a
// sorted file such a column gives the answer away, and on new rows it says nothing.
bool looks_like_id(const std::string& name, const Cells& cells, bool is_numeric, char decimal);

}  // namespace lockstep::io
