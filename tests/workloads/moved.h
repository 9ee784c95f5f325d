// Moves the code of the file that includes this, in the ways of loaders for huge pages.
#pragma once
#include "common.h"
#include <fcntl.h>
#include <link.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096, RUN = PROT_READ | PROT_EXEC, WRITE = PROT_READ | PROT_WRITE };

// Maps a copy of some code over it. It must lie in another file than that code, which it may leave blank for a moment.
void replace(const char *how, char *start, size_t length, const char *content);

struct segment {
  uintptr_t inside;
  char *start;
  size_t length;
};

static int find_segment(struct dl_phdr_info *file, size_t size, void *wanted) {
  struct segment *segment = wanted;
  (void)size;
  for (const ElfW(Phdr) *header = file->dlpi_phdr; header < file->dlpi_phdr + file->dlpi_phnum; header++) {
    uintptr_t start = file->dlpi_addr + header->p_vaddr, first = start / PAGE * PAGE;
    if (header->p_type == PT_LOAD && segment->inside - start < header->p_memsz) {
      segment->start = (char *)first; // NOLINT(performance-no-int-to-ptr): the loader gives numbers
      segment->length = (start + header->p_memsz - first + PAGE - 1) / PAGE * PAGE;
    }
  }
  return 0;
}

// The pages of the segment that holds this address.
__attribute__((unused)) static struct segment segment_of(const void *address) {
  struct segment segment = {.inside = (uintptr_t)address};
  dl_iterate_phdr(find_segment, &segment);
  return segment;
}
