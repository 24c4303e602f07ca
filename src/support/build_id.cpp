#include "support/build_id.h"

#if __has_include(<link.h>)
#include <link.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <string_view>

namespace tilewright {
namespace {

std::string find_in_notes(std::string_view notes) {
  const auto padded = [](size_t size) { return (size + 3) / 4 * 4; };
  for (ElfW(Nhdr) note; notes.size() >= sizeof note;) {
    std::memcpy(&note, notes.data(), sizeof note);
    const size_t content = sizeof note + padded(note.n_namesz);
    const size_t end = content + padded(note.n_descsz);
    if (end > notes.size()) break;
    if (note.n_type == NT_GNU_BUILD_ID && notes.substr(sizeof note).starts_with("GNU")) {
      return std::string(notes.substr(content, note.n_descsz));
    }
    notes.remove_prefix(end);
  }
  return "";
}

int visit_object(dl_phdr_info* object, size_t /*size*/, void* id) {
  const std::span segments(object->dlpi_phdr, object->dlpi_phnum);
  const uintptr_t here = reinterpret_cast<uintptr_t>(&visit_object) - object->dlpi_addr;
  const auto holds_us = [&](const auto& segment) {
    return segment.p_type == PT_LOAD && here - segment.p_vaddr < segment.p_memsz;
  };
  if (std::ranges::none_of(segments, holds_us)) return 0;
  for (const auto& segment : segments) {
    if (segment.p_type != PT_NOTE) continue;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the loader gives addresses as integers
    const auto* start = reinterpret_cast<const char*>(object->dlpi_addr + segment.p_vaddr);
    *static_cast<std::string*>(id) += find_in_notes({start, segment.p_memsz});
  }
  return 1;
}

}  // namespace
}  // namespace tilewright
#endif

const std::string& tilewright::build_id() {
  static const std::string id = [] {
    std::string found;
#if __has_include(<link.h>)
    dl_iterate_phdr(visit_object, &found);
#endif
    return found;
  }();
  return id;
}
