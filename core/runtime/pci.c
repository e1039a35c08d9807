/* Finding the TPUs of this machine. */
#include <dirent.h>
#include <glob.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/status.h"
#include "cost/chips.h"
#include "runtime/cpu/host.h"
#include "torchtpu.h"

enum { GOOGLE_PCI_VENDOR = 0x1ae0 };

/* Programs run on these too, but we lack the figures to make them offline targets. */
static const Chip other_chips[] = {{"v3", 0x0027, 1}, {"v8t", 0x007c, 1}, {"v8i", 0x0083, 2}};

/* NULL past the last. */
static const Chip *known_chip(int index) {
  if (index < GENERATION_COUNT) return chip_of((Generation)index);
  index -= GENERATION_COUNT;
  return index < COUNT_OF(other_chips) ? &other_chips[index] : NULL;
}

static struct {
  TtChips chips;
  char name[32];
} declared;

void tt_declare_chips(const char *name, int chip_count) {
  (void)snprintf(declared.name, sizeof declared.name, "%s", name);
  int devices = 1;
  for (int i = 0; known_chip(i); i++)
    if (!strcmp(known_chip(i)->name, name)) devices = known_chip(i)->devices;
  declared.chips = (TtChips){chip_count * devices, declared.name, devices};
}

typedef struct Path {
  char text[PATH_MAX];
} Path;

/* One that is too long comes out empty, and so names nothing. */
static Path path_of(const char *folder, const char *middle, const char *last) {
  Path path;
  if (snprintf(path.text, PATH_MAX, "%s/%s/%s", folder, middle, last) >= PATH_MAX) *path.text = 0;
  return path;
}

/* Negative if the entry has no such file, or it cannot be read. */
static int64_t read_id(const char *folder, const char *entry, const char *file) {
  int64_t id;
  return host_read_number(path_of(folder, entry, file).text, &id) ? id : -1;
}

/* Google's network cards and disks have the same vendor. */
static const Chip *chip_at(const char *folder, const char *entry) {
  if (entry[0] == '.' || read_id(folder, entry, "vendor") != GOOGLE_PCI_VENDOR) return NULL;
  int64_t id = read_id(folder, entry, "device");
  for (int i = 0; known_chip(i); i++)
    if (known_chip(i)->pci_id == id) return known_chip(i);
  return NULL;
}

static int count_matches(Path pattern) {
  glob_t found = {0};
  int count = glob(pattern.text, GLOB_NOSORT, NULL, &found) ? 0 : (int)found.gl_pathc;
  globfree(&found);
  return count;
}

/* The entry's IOMMU group. Empty if it has none. */
static Path group_of(const char *pci_folder, const char *entry) {
  Path group;
  ssize_t length =
      readlink(path_of(pci_folder, entry, "iommu_group").text, group.text, PATH_MAX - 1);
  group.text[length < 0 ? 0 : length] = '\0';
  return group;
}

/* A container sees the whole bus, but only the device files of the chips that it was given. Such a
 * file is named after the entry's IOMMU group, or on newer kernels after the entry itself. */
static bool has_vfio_file(const char *pci_folder, const char *entry, const char *device_folder) {
  Path group = group_of(pci_folder, entry);
  if (*group.text && access(path_of(device_folder, "vfio", basename(group.text)).text, F_OK) == 0)
    return true;
  glob_t own = {0};
  bool is_there =
      glob(path_of(pci_folder, entry, "vfio-dev/vfio*").text, 0, NULL, &own) == 0 &&
      access(path_of(device_folder, "vfio/devices", basename(own.gl_pathv[0])).text, F_OK) == 0;
  globfree(&own);
  return is_there;
}

TtChips tt_find_chips(const char *pci_folder, const char *device_folder) {
  if (declared.chips.count) return declared.chips;
  if (!pci_folder) pci_folder = "/sys/bus/pci/devices";
  if (!device_folder) device_folder = "/dev";
  TtChips found = {0};
  DIR *listing = opendir(pci_folder);
  if (!listing) return found;
  /* The driver of v4 and older chips makes these files, which do not say whose they are. */
  int older_files = count_matches(path_of(device_folder, ".", "accel[0-9]*"));
  bool has_older_files = older_files > 0;
  for (const struct dirent *entry; (entry = readdir(listing));) {
    const Chip *chip = chip_at(pci_folder, entry->d_name);
    if (!chip) continue;
    /* Where nothing tells, the chip counts: libtpu's error is better than a run on the CPU. */
    bool is_known = has_older_files || *group_of(pci_folder, entry->d_name).text;
    if (!is_known || has_vfio_file(pci_folder, entry->d_name, device_folder) || older_files-- > 0)
      found = (TtChips){found.count + 1, chip->name, chip->devices};
  }
  closedir(listing);
  return found;
}
