/* Cache entries, as a file holds them and as a bucket answers. */
#include <sys/socket.h>
#include <unistd.h>

#include "fuzzer.h"
#include "runtime/cache/bucket.h"

static const Digest key;

/* Only the very bytes that we would write may pass. */
static void judge(Entry entry) {
  if (!entry_is_valid(entry, &key)) return;
  Entry ours =
      entry_create(&key, entry.bytes + ENTRY_HEADER_BYTES, entry.size - ENTRY_HEADER_BYTES);
  require(ours.size == entry.size && !memcmp(ours.bytes, entry.bytes, entry.size));
  entry_deinitialize(&ours);
}

static void judge_as_an_answer(const uint8_t *data, size_t size) {
  int ends[2];
  require(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0 && write_fully(ends[1], data, size) &&
          shutdown(ends[1], SHUT_WR) == 0);
  Bucket bucket;
  bucket_initialize(&bucket, ends[0]);
  Entry entry = bucket_get(&bucket, &key);
  judge(entry);
  entry_deinitialize(&entry);
  bucket_deinitialize(&bucket);
  close(ends[0]);
  close(ends[1]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  char *copy = copy_of(data, size, 0), *name = copy_of(data, size, 1);
  judge((Entry){copy, size});
  require(!entry_name_starts(name) || size >= ENTRY_NAME_LENGTH);
  memory_free(copy);
  memory_free(name);
  judge_as_an_answer(data, size);

  Entry entry = entry_create(&key, data, size);
  require(entry_is_valid(entry, &key));
  entry.bytes[(size ? data[0] + size : 0) % entry.size] ^= 1;
  require(!entry_is_valid(entry, &key));
  entry_deinitialize(&entry);
  return 0;
}
