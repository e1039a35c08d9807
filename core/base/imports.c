#define _GNU_SOURCE /* dl_iterate_phdr */
#include "base/imports.h"

#include <link.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

typedef struct Redirection {
  const void *address;
  const char *name;
  uintptr_t function;
} Redirection;

static const ElfW(Phdr) *
    segment_with(const struct dl_phdr_info *library, unsigned type, uintptr_t address) {
  for (int i = 0; i < library->dlpi_phnum; i++) {
    const ElfW(Phdr) *segment = &library->dlpi_phdr[i];
    bool holds = address - (library->dlpi_addr + segment->p_vaddr) < segment->p_memsz;
    if (segment->p_type == type && (holds || !address)) return segment;
  }
  return NULL;
}

/* glibc has already made the addresses among these absolute. */
static uintptr_t dynamic_entry(const struct dl_phdr_info *library, int64_t tag) {
  const ElfW(Phdr) *segment = segment_with(library, PT_DYNAMIC, 0);
  if (!segment) return 0;
  const ElfW(Dyn) *entry = (const ElfW(Dyn) *)(library->dlpi_addr + segment->p_vaddr);
  while (entry->d_tag != DT_NULL && entry->d_tag != tag) entry++;
  return entry->d_tag == tag ? entry->d_un.d_val : 0;
}

static void overwrite(const struct dl_phdr_info *library, uintptr_t slot, uintptr_t function) {
  uintptr_t page_size = (uintptr_t)sysconf(_SC_PAGESIZE), page = slot & ~(page_size - 1);
  /* The loader seals only the pages that this segment covers to their end. */
  bool is_sealed = segment_with(library, PT_GNU_RELRO, page + page_size - 1);
  if (is_sealed && mprotect((void *)page, page_size, PROT_READ | PROT_WRITE) != 0) return;
  __atomic_store_n((uintptr_t *)slot, function, __ATOMIC_RELEASE);
  if (is_sealed) mprotect((void *)page, page_size, PROT_READ);
}

static void redirect(const struct dl_phdr_info *library, const Redirection *wanted, int64_t table,
                     size_t first, size_t bytes) {
  const ElfW(Rela) *relocations = (const ElfW(Rela) *)dynamic_entry(library, table);
  const ElfW(Sym) *symbols = (const ElfW(Sym) *)dynamic_entry(library, DT_SYMTAB);
  const char *names = (const char *)dynamic_entry(library, DT_STRTAB);
  for (size_t i = first; i < bytes / sizeof *relocations; i++) {
    size_t symbol = ELF64_R_SYM(relocations[i].r_info);
    if (symbol && symbols[symbol].st_shndx == SHN_UNDEF &&
        strcmp(names + symbols[symbol].st_name, wanted->name) == 0)
      overwrite(library, library->dlpi_addr + relocations[i].r_offset, wanted->function);
  }
}

static int visit(struct dl_phdr_info *library, size_t size, void *redirection) {
  (void)size;
  const Redirection *wanted = redirection;
  if (wanted->address && !segment_with(library, PT_LOAD, (uintptr_t)wanted->address)) return 0;
  /* The loader leaves the addresses in a read-only table relative, as in the kernel's vDSO. */
  const ElfW(Phdr) *table = segment_with(library, PT_DYNAMIC, 0);
  if (!table || !(table->p_flags & PF_W)) return 0;
  redirect(library, wanted, DT_JMPREL, 0, dynamic_entry(library, DT_PLTRELSZ));
  /* The first ones name no symbol. */
  redirect(library, wanted, DT_RELA, dynamic_entry(library, DT_RELACOUNT),
           dynamic_entry(library, DT_RELASZ));
  return wanted->address != NULL;
}

void imports_redirect(const void *address, const char *name, uintptr_t function) {
  dl_iterate_phdr(visit, &(Redirection){address, name, function});
}
