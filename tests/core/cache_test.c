/* The disk cache: its format, its faults, eviction, claims, and its use by a device. */
#include "runtime/cache/cache.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "programs.h"
#include "scratch.h"
#include "strict_plugin.h"

enum { PAYLOAD_BYTES = 912, ENTRY_BYTES = ENTRY_HEADER_BYTES + PAYLOAD_BYTES, ROOMY = 1 << 30 };
enum { NOBODY = 65534 };

static const char *folder;
static char payload[PAYLOAD_BYTES] = "machine code";

static Digest key_of(int number) { return sha256_of(&number, sizeof number); }

static Path path_of(int number) {
  Digest key = key_of(number);
  Path path;
  (void)snprintf(path.text, sizeof path.text, "%s/%s", folder, entry_name(&key).text);
  return path;
}

static TtCache *open_cache(int64_t most_bytes, bool is_shared) {
  TtCache *cache;
  if (!CHECK_OK(tt_cache_open(&(TtCacheOptions){folder, most_bytes, is_shared}, &cache))) abort();
  return cache;
}

static void clear_and_release(TtCache *cache) {
  CHECK_OK(tt_cache_clear(cache));
  tt_cache_release(cache);
}

static void put(TtCache *cache, int number) {
  Digest key = key_of(number);
  cache_write(cache, &key, payload, sizeof payload);
}

static bool has(TtCache *cache, int number) {
  Digest key = key_of(number);
  Entry entry = cache_read(cache, &key);
  bool is_found = entry.bytes != NULL;
  if (is_found)
    CHECK(entry.size == ENTRY_BYTES &&
          !memcmp(entry.bytes + ENTRY_HEADER_BYTES, payload, sizeof payload));
  entry_deinitialize(&entry);
  return is_found;
}

static TtCacheUsage usage_of(TtCache *cache) {
  TtCacheUsage usage;
  CHECK_OK(tt_cache_usage(cache, &usage));
  return usage;
}

static bool hashes_to(const char *text, int repeats, const char *digits) {
  Sha256 hash = sha256_begin();
  for (int i = 0; i < repeats; i++) sha256_add(&hash, text, strlen(text));
  Digest digest = sha256_end(&hash);
  return strncmp(entry_name(&digest).text, digits, 64) == 0;
}

/* NIST's examples. */
static void test_sha256(void) {
  CHECK(hashes_to("", 1, "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"));
  CHECK(hashes_to("abc", 1, "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"));
  CHECK(hashes_to("abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq", 1,
                  "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1"));
  CHECK(hashes_to("aaaaaaaaaa", 100000,
                  "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0"));
}

static void test_format(void) {
  Digest key = key_of(0), other = key_of(1), checksum = sha256_of(payload, sizeof payload);
  Entry entry = entry_create(&key, payload, sizeof payload);
  CHECK(!memcmp(entry.bytes, "TORCHTPU\1\0\0\0\0\0\0\0", 16) &&
        !memcmp(entry.bytes + 16, &key, 32));
  CHECK(!memcmp(entry.bytes + 48, "\x90\3\0\0\0\0\0\0", 8) &&
        !memcmp(entry.bytes + 56, &checksum, 32));
  CHECK(entry_is_valid(entry, &key) && !entry_is_valid(entry, &other));
  int accepted = 0;
  for (size_t i = 0; i < entry.size; i++) {
    accepted += entry_is_valid((Entry){entry.bytes, i}, &key);
    entry.bytes[i]++;
    accepted += entry_is_valid(entry, &key);
    entry.bytes[i]--;
  }
  CHECK(accepted == 0);
  entry_deinitialize(&entry);
}

static void test_bad_files_are_misses_and_are_replaced(void) {
  TtCache *cache = open_cache(ROOMY, false);
  for (int i = 0; i < 8; i++) put(cache, i);
  CHECK(truncate(path_of(0).text, 0) == 0 && truncate(path_of(1).text, ENTRY_BYTES - 1) == 0);
  CHECK(truncate(path_of(2).text, ENTRY_BYTES + 1) == 0 &&
        truncate(path_of(3).text, 1LL << 33) == 0);
  CHECK(rename(path_of(4).text, path_of(5).text) == 0 && mkfifo(path_of(4).text, 0600) == 0);
  CHECK(chmod(path_of(6).text, 0666) == 0);
  for (int i = 0; i < 7; i++) {
    CHECK(!has(cache, i));
    put(cache, i);
    CHECK(has(cache, i));
  }
  CHECK(has(cache, 7));
  clear_and_release(cache);
}

static void test_trust(void) {
  TtCache *cache;
  TtCacheOptions options = {folder, ROOMY};
  CHECK(chmod(folder, 0770) == 0);
  CHECK_FAILS(tt_cache_open(&options, &cache), TT_RUNTIME_ERROR, "other users can write");
  cache = open_cache(ROOMY, true);
  put(cache, 0);
  struct stat facts;
  CHECK(has(cache, 0) && stat(path_of(0).text, &facts) == 0 && (facts.st_mode & 0777) == 0660);
  clear_and_release(cache);
  CHECK(chmod(folder, 0700) == 0);
  if (geteuid() != 0) return;
  CHECK(chown(folder, NOBODY, NOBODY) == 0);
  CHECK_FAILS(tt_cache_open(&options, &cache), TT_RUNTIME_ERROR, "another user owns it");
  CHECK(chown(folder, 0, 0) == 0);
}

static void test_eviction_drops_what_was_used_longest_ago(void) {
  TtCache *cache = open_cache(10 * ENTRY_BYTES, false);
  for (int i = 0; i < 10; i++) {
    put(cache, i);
    CHECK(utimensat(AT_FDCWD, path_of(i).text, (struct timespec[]){{i + 1}, {i + 1}}, 0) == 0);
  }
  CHECK(usage_of(cache).entries == 10 && has(cache, 0));
  put(cache, 10);
  CHECK(has(cache, 0) && !has(cache, 1) && !has(cache, 3) && has(cache, 4) && has(cache, 10));
  for (int i = 11; i < 50; i++) {
    put(cache, i);
    CHECK(usage_of(cache).bytes <= 10 * ENTRY_BYTES && has(cache, i));
  }
  clear_and_release(cache);
  cache = open_cache(ENTRY_BYTES - 1, false);
  put(cache, 0);
  CHECK(!has(cache, 0));
  clear_and_release(cache);
}

static pid_t start_child(void (*work)(int), int number) {
  pid_t child = fork();
  if (child) return child;
  work(number);
  _exit(checks_failed != 0);
}

static int status_of(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

/* Unless it is ignored, the signal kills us in the middle of the write. */
static void write_to_a_full_disk(int is_fatal) {
  TtCache *cache = open_cache(ROOMY, false);
  (void)signal(SIGXFSZ, is_fatal ? SIG_DFL : SIG_IGN);
  setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
  setrlimit(RLIMIT_FSIZE, &(struct rlimit){ENTRY_BYTES / 2, ENTRY_BYTES / 2});
  Digest key = key_of(0);
  CHECK(cache_claim(cache, &key, 0));
  put(cache, 0);
}

static void use_read_only(int number) {
  if (geteuid() == 0) CHECK(seteuid(NOBODY) == 0);
  TtCache *cache = open_cache(ROOMY, true);
  put(cache, number + 1);
  CHECK(has(cache, number) && !has(cache, number + 1) && !usage_of(cache).is_writable);
}

static void test_failed_writes(void) {
  CHECK(status_of(start_child(write_to_a_full_disk, false)) == 0);
  CHECK(WTERMSIG(status_of(start_child(write_to_a_full_disk, true))) == SIGXFSZ);
  TtCache *cache = open_cache(ROOMY, false);
  Digest key = key_of(0);
  CHECK(usage_of(cache).entries == 0 && cache_claim(cache, &key, 0));
  put(cache, 0);
  CHECK(chmod(path_of(0).text, 0444) == 0 && chmod(folder, 0555) == 0);
  CHECK(status_of(start_child(use_read_only, 0)) == 0);
  CHECK(chmod(folder, 0700) == 0);
  clear_and_release(cache);
}

static void fail_to_claim(int number) {
  Digest held = key_of(number), vacant = key_of(number + 1);
  TtCache *cache = open_cache(ROOMY, false);
  CHECK(!cache_claim(cache, &held, 30) && cache_claim(cache, &vacant, 0));
}

static void churn(int seed) {
  TtCache *cache = open_cache(10 * ENTRY_BYTES, false);
  for (int i = 0; i < 100; i++)
    if (!has(cache, i * seed % 31)) put(cache, i * seed % 31);
}

static void test_processes(void) {
  TtCache *cache = open_cache(ROOMY, false);
  Digest key = key_of(0);
  CHECK(cache_claim(cache, &key, 0) && status_of(start_child(fail_to_claim, 0)) == 0);
  cache_unclaim(cache, &key);
  pid_t children[8];
  for (int i = 0; i < COUNT_OF(children); i++) children[i] = start_child(churn, i + 1);
  for (int i = 0; i < COUNT_OF(children); i++) CHECK(status_of(children[i]) == 0);
  CHECK(usage_of(cache).entries > 0 && usage_of(cache).bytes <= 10 * ENTRY_BYTES);
  clear_and_release(cache);
}

/* Opens a new device, as a new process would, and checks a launch that takes a donation. */
static Origin origin_of_add(const char *plugin, TtCache *cache) {
  Device *device;
  Executable *executable;
  Origin origin;
  if (!CHECK_OK(device_create(&(TtOptions){.plugin_path = plugin, .cache = cache}, &device)) ||
      !CHECK_OK(executable_obtain(device, plain_module(ADD_IN_PLACE), &executable, &origin)))
    abort();
  Buffer *inputs[] = {four_of(device, 1), four_of(device, 2)}, *sum = NULL;
  CHECK_OK(executable_launch(executable, inputs, 2, &sum, NULL));
  CHECK(holds_four_of(device, sum, 3) && !buffer_is_alive(device, inputs[0]));
  buffer_release(device, inputs[0]);
  buffer_release(device, inputs[1]);
  buffer_release(device, sum);
  executable_release(executable);
  device_release(device);
  return origin;
}

static void test_devices(void) {
  TtCache *cache = open_cache(ROOMY, false);
  CHECK(origin_of_add(CPU_PLUGIN_PATH, cache) == ORIGIN_COMPILER);
  CHECK(origin_of_add(CPU_PLUGIN_PATH, cache) == ORIGIN_DISK);

  strict_plugin_fail_call(1, "save");
  CHECK(origin_of_add(STRICT_PLUGIN_PATH, cache) == ORIGIN_COMPILER &&
        strict_plugin_failure_fired());
  CHECK(origin_of_add(STRICT_PLUGIN_PATH, cache) == ORIGIN_COMPILER);
  strict_plugin_fail_call(1, "load"); /* it looks again once it has the claim */
  CHECK(origin_of_add(STRICT_PLUGIN_PATH, cache) == ORIGIN_DISK && strict_plugin_failure_fired());
  CHECK(strict_plugin_live_executables() == 0);

  setenv("XLA_FLAGS", "--xla_backend_optimization_level=1", 1);
  CHECK(origin_of_add(CPU_PLUGIN_PATH, cache) == ORIGIN_COMPILER);
  setenv("LIBTPU_INIT_ARGS", "--xla_tpu_autofdo=false", 1);
  CHECK(origin_of_add(CPU_PLUGIN_PATH, cache) == ORIGIN_COMPILER);
  clear_and_release(cache);
}

int main(void) {
  Scratch scratch;
  folder = scratch_create(&scratch);
  /* Removing the folder at the end shows that clearing took all of ours, and nothing else. */
  scratch_file(&scratch, folder, "notes.ttx", "mine", 4);
  scratch_file(&scratch, folder, "torchtpu.ledger", "no ledger at all", 16);
  test_sha256();
  test_format();
  test_bad_files_are_misses_and_are_replaced();
  test_trust();
  test_eviction_drops_what_was_used_longest_ago();
  test_failed_writes();
  test_processes();
  test_devices();
  scratch_remove(&scratch);
  return check_summary();
}
