/* Finding TPUs on a mock PCI bus, and the names of offline targets. */
#include "cost/targets.h"
#include "runtime/runtime.h"
#include "scratch.h"

static const char *add_card(Scratch *scratch, const char *slot, const char *vendor,
                            const char *device) {
  const char *folder = scratch_folder(scratch, scratch->made[0].text, slot);
  if (vendor) scratch_file(scratch, folder, "vendor", vendor, strlen(vendor));
  if (device) scratch_file(scratch, folder, "device", device, strlen(device));
  return folder;
}

static void test_each_generation(void) {
  static const struct {
    const char *id, *name;
    int devices;
  } cases[] = {{"0x005e\n", "v4", 1},  {"0x0062\n", "v5p", 1},   {"0x0063\n", "v5e", 1},
               {"0x006f\n", "v6e", 1}, {"0x0076\n", "tpu7x", 2}, {"0x0027\n", "v3", 1},
               {"0x007c\n", "v8t", 1}, {"0x0083\n", "v8i", 2}};
  for (int i = 0; i < COUNT_OF(cases); i++) {
    Scratch scratch;
    const char *bus = scratch_create(&scratch);
    add_card(&scratch, "0000:00:04.0", "0x1ae0\n", cases[i].id);
    TtChips chips = tt_find_chips(bus, bus);
    CHECK(chips.count == 1 && strcmp(chips.name, cases[i].name) == 0);
    CHECK(chips.devices_per_chip == cases[i].devices);
    scratch_remove(&scratch);
  }
}

static void test_an_untidy_bus(void) {
  Scratch scratch;
  const char *bus = scratch_create(&scratch);
  add_card(&scratch, "network-card", "0x1ae0\n", "0x0042\n");
  add_card(&scratch, "other-vendor", "0x8086\n", "0x006f\n");
  add_card(&scratch, "no-device-file", "0x1ae0\n", NULL);
  add_card(&scratch, "empty", "", "");
  add_card(&scratch, "garbage", "0x1ae0\n", "0x006f and more\n");
  scratch_folder(&scratch, add_card(&scratch, "unreadable", NULL, "0x006f\n"), "vendor");
  scratch_file(&scratch, bus, "plain-file", "", 0);
  TtChips chips = tt_find_chips(bus, bus);
  CHECK(chips.count == 0 && chips.name == NULL);
  add_card(&scratch, "blanks", "  0x1ae0 \r\n", "\t0x006f\n\n");
  add_card(&scratch, "capitals", "0X1AE0", "0x006F");
  chips = tt_find_chips(bus, bus);
  CHECK(chips.count == 2 && strcmp(chips.name, "v6e") == 0);
  scratch_remove(&scratch);
  CHECK(tt_find_chips(bus, bus).count == 0);
}

static void test_target_names(void) {
  static const char *const right[][2] = {{"v4-8", "v4:2x2x1"},       {"v5e-1", "v5e:1x1"},
                                         {"v5litepod-8", "v5e:2x4"}, {"v5p-128", "v5:4x4x4"},
                                         {" V6E-4\n", "v6e:2x2"},    {"v6e-16", "v6e:4x4"},
                                         {"tpu7x-2", "tpu7x:1x1x1"}, {"TPU7x-8", "tpu7x:2x2x1"}};
  for (int i = 0; i < COUNT_OF(right); i++) {
    Target target;
    CHECK(CHECK_OK(target_parse(right[i][0], &target)) && !strcmp(target.topology, right[i][1]));
  }
  static const char *const wrong[] = {NULL,
                                      "",
                                      "v6e",
                                      "v6e-",
                                      "v6e-3",
                                      "v6e-0",
                                      "v6e--1",
                                      "v6e-1x",
                                      "v6e-1 1",
                                      "v9-8",
                                      "v5p-4",
                                      "%s%n",
                                      "v6e-99999999999999999999"};
  for (int i = 0; i < COUNT_OF(wrong); i++)
    CHECK_FAILS(tt_check_target(wrong[i]), TT_VALUE_ERROR, "v6e-1, v6e-4, v6e-8");
}

int main(void) {
  test_each_generation();
  test_an_untidy_bus();
  test_target_names();
  return check_summary();
}
