/* Opening a device with plugins that are missing, broken or wrong. */
#include <unistd.h>

#include "programs.h"
#include "scratch.h"

static TtStatus try_opening(const char *path, bool is_libtpu) {
  Device *device = NULL;
  TtStatus status = device_create(&(TtOptions){path, is_libtpu}, &device);
  device_release(device);
  return status;
}

static void test_bad_files(void) {
  Scratch scratch;
  const char *folder = scratch_create(&scratch);
  CHECK_FAILS(try_opening(NULL, false), TT_RUNTIME_ERROR, "path is empty");
  CHECK_FAILS(try_opening("/no/such.so", false), TT_RUNTIME_ERROR, "'/no/such.so': No such file");
  CHECK_FAILS(try_opening(folder, false), TT_RUNTIME_ERROR, "not a file");
  const char *text = scratch_file(&scratch, folder, "text.so", ADD, sizeof ADD);
  CHECK_FAILS(try_opening(text, false), TT_RUNTIME_ERROR, "not a 64-bit shared library");
  static char head[1 << 16];
  FILE *plugin = fopen(CPU_PLUGIN_PATH, "rb");
  CHECK(plugin && fread(head, sizeof head, 1, plugin) == 1 && fclose(plugin) == 0);
  const char *cut = scratch_file(&scratch, folder, "cut.so", head, sizeof head);
  CHECK_FAILS(try_opening(cut, false), TT_RUNTIME_ERROR, "truncated");
  CHECK_FAILS(try_opening(OTHER_LIBRARY_PATH, false), TT_RUNTIME_ERROR, "not export GetPjrtApi");
  scratch_remove(&scratch);
}

static void test_wrong_versions(void) {
  setenv("STRICT_PLUGIN_API_VERSION", "1.90", 1);
  CHECK_FAILS(try_opening(STRICT_PLUGIN_PATH, false), TT_RUNTIME_ERROR, "API version 1.90");
  setenv("STRICT_PLUGIN_API_VERSION", "0.12", 1);
  CHECK_FAILS(try_opening(STRICT_PLUGIN_PATH, false), TT_RUNTIME_ERROR, "API version 0.12");
  unsetenv("STRICT_PLUGIN_API_VERSION");
  unsetenv("STRICT_PLUGIN_INNER");
  CHECK_FAILS(try_opening(STRICT_PLUGIN_PATH, false), TT_RUNTIME_ERROR, "STRICT_PLUGIN_INNER");
}

static void test_libtpu_is_not_loaded_without_a_tpu(void) {
  if (tt_find_chips(NULL, NULL).count) return;
  CHECK_FAILS(try_opening(FALSE_LIBTPU_PATH, false), TT_RUNTIME_ERROR, "has no TPU");
  CHECK_FAILS(try_opening(FALSE_LIBTPU_PATH, true), TT_RUNTIME_ERROR, "has no TPU");
}

static void test_only_libtpu_compiles_for_targets(void) {
  TtEstimate estimate;
  CHECK_FAILS(tt_compile_for(ADD, "v6e-1", CPU_PLUGIN_PATH, &estimate), TT_RUNTIME_ERROR,
              "is not libtpu");
  CHECK_FAILS(tt_compile_for(ADD, "v6e-1", "/no/such.so", &estimate), TT_RUNTIME_ERROR, "No such");
  CHECK_FAILS(tt_compile_for(ADD, "v6", FALSE_LIBTPU_PATH, &estimate), TT_VALUE_ERROR, "unknown");
}

static void test_opening_is_silent(void) {
  unsetenv("TF_CPP_MIN_LOG_LEVEL");
  FILE *log = tmpfile();
  int real_stderr = dup(STDERR_FILENO);
  if (!log || real_stderr < 0 || dup2(fileno(log), STDERR_FILENO) < 0) abort();
  TtStatus status = try_opening(CPU_PLUGIN_PATH, false);
  dup2(real_stderr, STDERR_FILENO);
  CHECK_OK(status);
  CHECK(lseek(fileno(log), 0, SEEK_END) == 0);
  CHECK(fclose(log) == 0 && close(real_stderr) == 0);
  CHECK(!getenv("TF_CPP_MIN_LOG_LEVEL"));
}

int main(void) {
  test_bad_files();
  test_wrong_versions();
  test_libtpu_is_not_loaded_without_a_tpu();
  test_only_libtpu_compiles_for_targets();
  test_opening_is_silent();
  setenv("STRICT_PLUGIN_INNER", CPU_PLUGIN_PATH, 1);
  CHECK_OK(try_opening(STRICT_PLUGIN_PATH, true));
  return check_summary();
}
