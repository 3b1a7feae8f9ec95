#pragma once

#include "io/file.h"

namespace lockstep {

// With this for a field, a file of JSON Lines counts as plain text.
constexpr std::string_view kWholeLines = "*";

struct TextFormat {
  std::string field = "text";  // Of JSON Lines.
  std::string encoding;
};

// If the file holds JSON Lines, hands over one field of each line as it is, and returns true.
bool read_json_lines(const io::Path& path, const TextFormat& format,
                     const std::function<void(std::string)>& take);

// Hands over the text of a file in pieces, as io::read_text does, and calls `end_document` after
// it. In a file of JSON Lines, one field of each line is a document, with a line end after it.
// Returns whether it was such a file.
bool read_documents(const io::Path& path, const TextFormat& format,
                    const std::function<void(std::string_view)>& take,
                    const std::function<void()>& end_document);

}  // namespace lockstep
