#include "src/monitor/run_files.h"

#include <fstream>

#include "io/json.h"
#include "io/text_file.h"

namespace lockstep {

Json read_run_file(const io::Path& path) {
  if (!exists(path)) return {};
  const std::string text = io::read_whole_text(path, kLargestRunFile);
  return io::blaming(path.string(), [&] {
    io::check_json_limits(text);
    return Json::parse(text);
  });
}

void for_each_whole_line(const io::Path& path, const std::function<bool(std::string_view)>& take) {
  constexpr std::streamsize kLongestMetricsLine = 1 << 16;
  std::string line(kLongestMetricsLine + 1, '\0');
  std::ifstream file(path);
  while (file.getline(line.data(), std::ssize(line)) && !file.eof()) {
    if (!take({line.data(), static_cast<size_t>(file.gcount() - 1)})) return;
  }
  if (file.is_open() && !file.eof())
    refuse("{} cannot be read, or has a line beyond the limit of {}.", path.string(),
           format_bytes(kLongestMetricsLine));
}

}  // namespace lockstep
