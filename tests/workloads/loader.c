// A library that maps a copy of some code over the original.
#include "moved.h"

static void *checked(void *mapped) {
  if (mapped == MAP_FAILED)
    abort();
  return mapped;
}

static void map_file(int file, char *start, size_t length, const char *content) {
  if (write(file, content, length) != (ssize_t)length)
    abort();
  checked(mmap(start, length, RUN, MAP_PRIVATE | MAP_FIXED, file, 0));
  close(file);
}

void replace(const char *how, char *start, size_t length, const char *content) {
  const int anonymous = MAP_PRIVATE | MAP_ANONYMOUS;
  char *copy = checked(mmap(NULL, length, WRITE, anonymous, -1, 0));
  memcpy(copy, content, length);
  if (!strcmp(how, "memfd")) {
    map_file(memfd_create("text", 0), start, length, copy);
  } else if (!strcmp(how, "file")) {
    char name[] = "text.XXXXXX";
    map_file(mkstemp(name), start, length, copy);
  } else if (!strcmp(how, "mremap")) {
    mprotect(copy, length, RUN);
    checked(mremap(copy, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, start));
  } else if (!strcmp(how, "writable")) {
    memcpy(checked(mmap(start, length, WRITE | RUN, anonymous | MAP_FIXED, -1, 0)), copy, length);
  } else {
    memcpy(checked(mmap(start, length, WRITE, anonymous | MAP_FIXED, -1, 0)), copy, length);
    mprotect(start, length, RUN);
  }
  __builtin___clear_cache(start, start + length);
}
