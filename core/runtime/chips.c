#include "runtime/chips.h"

#include <dirent.h>
#include <limits.h>
#include <stdio.h>

#include "runtime/host.h"
#include "torchtpu.h"

enum { GOOGLE_PCI_VENDOR = 0x1ae0 };

/* Memory, peak flops and bandwidth are Google's published figures, and so is v4's clock. The other
 * clocks are derived, as the peak over the flops of a cycle: 4 (v5e) or 8 (v5p) matrix units of
 * 128 x 128, and 4 (v6e) or 8 (7x) of 256 x 256, at two flops a cell. */
static const Chip chips[GENERATION_COUNT] = {
    [TPU_V4] = {"v4", 0x005e, 1, 32, 1.05e9, 275e12, 1200e9, 31486},
    [TPU_V5E] = {"v5e", 0x0063, 1, 16, 1.5e9, 197e12, 819e9, 16126},
    [TPU_V5P] = {"v5p", 0x0062, 1, 95, 1.75e9, 459e12, 2765e9, 98028},
    [TPU_V6E] = {"v6e", 0x006f, 1, 32, 1.75e9, 918e12, 1640e9, 31994},
    [TPU_7X] = {"tpu7x", 0x0076, 2, 192, 2.2e9, 2307e12, 7380e9, 97014},
};

const Chip *chip_of(Generation generation) { return &chips[generation]; }

/* Negative if the entry has no such file, or it cannot be read. */
static int64_t read_id(const char *folder, const char *entry, const char *file) {
  char path[PATH_MAX];
  int64_t id;
  int length = snprintf(path, sizeof path, "%s/%s/%s", folder, entry, file);
  return length < (int)sizeof path && host_read_number(path, &id) ? id : -1;
}

/* Google's network cards and disks have the same vendor. */
static const Chip *chip_at(const char *folder, const char *entry) {
  if (entry[0] == '.' || read_id(folder, entry, "vendor") != GOOGLE_PCI_VENDOR) return NULL;
  int64_t id = read_id(folder, entry, "device");
  for (int i = 0; i < GENERATION_COUNT; i++)
    if (chips[i].pci_id == id) return &chips[i];
  return NULL;
}

TtChips tt_find_chips(const char *pci_folder) {
  if (!pci_folder) pci_folder = "/sys/bus/pci/devices";
  TtChips found = {0};
  DIR *listing = opendir(pci_folder);
  if (!listing) return found;
  for (const struct dirent *entry; (entry = readdir(listing));) {
    const Chip *chip = chip_at(pci_folder, entry->d_name);
    if (chip) found = (TtChips){found.count + 1, chip->name, chip->devices};
  }
  closedir(listing);
  return found;
}
