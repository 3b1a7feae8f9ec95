#include "src/job/version.h"

#include <link.h>

#include "ops/base/digest.h"

namespace lockstep {

std::string version() { return LOCKSTEP_VERSION; }

// The linker leaves a digest of the whole program in its notes, which stripping does not change.
std::string build_digest() {
  Digest digest;
  const auto add_notes = [](dl_phdr_info* program, size_t /*size*/, void* erased) {
    for (const auto& segment : std::span(program->dlpi_phdr, program->dlpi_phnum)) {
      if (segment.p_type != PT_NOTE) continue;
      // NOLINTNEXTLINE(performance-no-int-to-ptr): the loader gives addresses as numbers.
      const auto* notes = reinterpret_cast<const std::byte*>(program->dlpi_addr + segment.p_vaddr);
      static_cast<Digest*>(erased)->add(ConstBytes(notes, segment.p_memsz));
    }
    return 1;  // The program comes first; skip the libraries.
  };
  dl_iterate_phdr(add_notes, &digest);
  return digest.hex().substr(0, 16);
}

}  // namespace lockstep
