#include "runtime/cache/entry.h"

#include <endian.h>
#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/memory.h"

enum { FORMAT_VERSION = 1, KEY_DIGITS = 2 * sizeof(Digest) };

static const char digits[] = "0123456789abcdef", suffix[] = ".ttx";

typedef struct Header {
  char magic[8];
  uint64_t version;
  Digest key;
  uint64_t payload_size;
  Digest checksum;
} Header;

_Static_assert(sizeof(Header) == ENTRY_HEADER_BYTES, "a header has no padding");
_Static_assert(KEY_DIGITS + sizeof suffix == sizeof(EntryName), "a name is a key and a suffix");

EntryName entry_name(const Digest *key) {
  EntryName name;
  for (int i = 0; i < KEY_DIGITS; i++)
    name.text[i] = digits[key->bytes[i / 2] >> (i % 2 ? 0 : 4) & 15];
  memcpy(name.text + KEY_DIGITS, suffix, sizeof suffix);
  return name;
}

bool entry_name_starts(const char *text) {
  return strspn(text, digits) == KEY_DIGITS &&
         strncmp(text + KEY_DIGITS, suffix, strlen(suffix)) == 0;
}

static Header header_for(const Digest *key, const void *payload, size_t size) {
  return (Header){.magic = {'T', 'O', 'R', 'C', 'H', 'T', 'P', 'U'},
                  .version = htole64(FORMAT_VERSION),
                  .key = *key,
                  .payload_size = htole64(size),
                  .checksum = sha256_of(payload, size)};
}

Entry entry_allocate(uint64_t size) {
  bool is_possible = size >= ENTRY_HEADER_BYTES && size <= ENTRY_MAX_BYTES;
  char *bytes = is_possible ? memory_allocate(size) : NULL;
  return (Entry){bytes, bytes ? size : 0};
}

Entry entry_create(const Digest *key, const void *payload, size_t payload_size) {
  Entry entry = entry_allocate(sizeof(Header) + payload_size);
  if (!entry.bytes) return entry;
  Header header = header_for(key, payload, payload_size);
  memcpy(entry.bytes, &header, sizeof header);
  memcpy(entry.bytes + sizeof header, payload, payload_size);
  return entry;
}

void entry_deinitialize(Entry *entry) {
  memory_free(entry->bytes);
  *entry = (Entry){0};
}

bool entry_is_valid(Entry entry, const Digest *key) {
  if (entry.size < sizeof(Header)) return false;
  Header header = header_for(key, entry.bytes + sizeof header, entry.size - sizeof header);
  return memcmp(entry.bytes, &header, sizeof header) == 0;
}

bool read_fully(int descriptor, void *out_bytes, size_t size) {
  for (size_t done = 0; done < size;) {
    ssize_t count = read(descriptor, (char *)out_bytes + done, size - done);
    if (count == 0 || (count < 0 && errno != EINTR)) return false;
    if (count > 0) done += (size_t)count;
  }
  return true;
}

bool write_fully(int descriptor, const void *bytes, size_t size) {
  for (size_t done = 0; done < size;) {
    const char *next = (const char *)bytes + done;
    ssize_t count = send(descriptor, next, size - done, MSG_NOSIGNAL);
    if (count < 0 && errno == ENOTSOCK) count = write(descriptor, next, size - done);
    if (count == 0 || (count < 0 && errno != EINTR)) return false;
    if (count > 0) done += (size_t)count;
  }
  return true;
}
