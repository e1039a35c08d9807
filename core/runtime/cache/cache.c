/* Besides its entries, the folder has a ledger. That file holds their total size, so that a write
 * needs no scan. A lock on its first byte guards the total, and locks far past its end are the
 * claims on keys. They are POSIX record locks: those work over NFS, and a fork inherits none. */
#include "runtime/cache/cache.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/status.h"
#include "runtime/cache/bucket.h"

enum { TOTAL_BYTE = 0, MAX_LEDGER_MILLISECONDS = 5000, ABANDONED_DRAFT_SECONDS = 3600 };

/* Whatever stands in a file's place, opening it must neither block nor lead elsewhere. */
enum { SAFELY = O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK };

static const char ledger_name[] = "torchtpu.ledger", draft_mark[] = ".draft-";

struct TtCache {
  int folder; /* held open, so that it stays the one that we checked */
  int ledger; /* negative if we cannot write */
  mode_t file_mode;
  bool is_shared;
  int64_t most_bytes;
  pthread_mutex_t total_lock; /* a record lock does not keep out our own threads */
  Bucket bucket;
};

/* ---- Opening ---- */

static const char *reason_for_distrust(const struct stat *facts) {
  if (facts->st_uid != geteuid()) return "another user owns it";
  return facts->st_mode & (S_IWGRP | S_IWOTH) ? "other users can write to it" : NULL;
}

/* Gives 0, or errno for the innermost folder. */
static int make_folders(const char *path) {
  char parent[PATH_MAX] = {0};
  for (size_t i = 0; path[i] && i < sizeof parent - 1; i++) {
    if (i && path[i] == '/') (void)mkdir(parent, S_IRWXU);
    parent[i] = path[i];
  }
  return mkdir(path, S_IRWXU) == 0 || errno == EEXIST ? 0 : errno;
}

static TtStatus open_folder(TtCache *cache, const char *path) {
  int making_error = make_folders(path);
  cache->folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  struct stat facts;
  if (cache->folder < 0 || fstat(cache->folder, &facts) != 0)
    return status_create(TT_RUNTIME_ERROR, "%s", strerror(making_error ? making_error : errno));
  const char *reason = cache->is_shared ? NULL : reason_for_distrust(&facts);
  if (reason)
    return status_create(TT_RUNTIME_ERROR,
                         "%s, and its entries run as machine code. Make it yours alone (chmod "
                         "go-w), or trust it with TORCH_TPU_CACHE_SHARED=1",
                         reason);
  cache->file_mode = facts.st_mode & DEFFILEMODE;
  return NULL;
}

/* Whoever may use the folder may use its files, whatever our umask. */
static int create_file(const TtCache *cache, const char *name) {
  int file = openat(cache->folder, name, O_RDWR | O_CREAT | O_EXCL | SAFELY, cache->file_mode);
  if (file >= 0) (void)fchmod(file, cache->file_mode);
  return file;
}

TtStatus tt_cache_open(const TtCacheOptions *options, TtCache **out_cache) {
  TtCache *cache = memory_allocate(sizeof *cache);
  if (!cache) return status_no_memory();
  *cache =
      (TtCache){.ledger = -1, .is_shared = options->is_shared, .most_bytes = options->most_bytes};
  pthread_mutex_init(&cache->total_lock, NULL);
  bucket_initialize(&cache->bucket, options->bucket_socket);
  TtStatus status = open_folder(cache, options->folder);
  if (status) {
    tt_cache_release(cache);
    return status_prefix(status, "cannot use the cache folder '%s'", options->folder);
  }
  cache->ledger = create_file(cache, ledger_name);
  if (cache->ledger < 0) cache->ledger = openat(cache->folder, ledger_name, O_RDWR | SAFELY);
  *out_cache = cache;
  return NULL;
}

void tt_cache_release(TtCache *cache) {
  if (!cache) return;
  if (cache->folder >= 0) close(cache->folder);
  if (cache->ledger >= 0) close(cache->ledger);
  pthread_mutex_destroy(&cache->total_lock);
  bucket_deinitialize(&cache->bucket);
  memory_free(cache);
}

/* ---- Locks ---- */

static bool set_lock(const TtCache *cache, off_t byte, short type) {
  struct flock range = {.l_type = type, .l_whence = SEEK_SET, .l_start = byte, .l_len = 1};
  return fcntl(cache->ledger, F_SETLK, &range) == 0;
}

static bool await_lock(const TtCache *cache, off_t byte, int64_t most_milliseconds) {
  enum { PAUSE_MILLISECONDS = 10 };
  for (int64_t waited = 0; !set_lock(cache, byte, F_WRLCK); waited += PAUSE_MILLISECONDS) {
    if ((errno != EAGAIN && errno != EACCES) || waited >= most_milliseconds) return false;
    usleep(PAUSE_MILLISECONDS * 1000);
  }
  return true;
}

static off_t byte_of(const Digest *key) {
  uint64_t word;
  memcpy(&word, key->bytes, sizeof word);
  return (off_t)(word >> 2) + TOTAL_BYTE + 1;
}

bool cache_claim(TtCache *cache, const Digest *key, int64_t most_milliseconds) {
  return await_lock(cache, byte_of(key), most_milliseconds);
}

void cache_unclaim(TtCache *cache, const Digest *key) { set_lock(cache, byte_of(key), F_UNLCK); }

/* Without the lock, the total may be wrong until the next scan, and nothing worse. */
static void lock_total(TtCache *cache) {
  pthread_mutex_lock(&cache->total_lock);
  await_lock(cache, TOTAL_BYTE, MAX_LEDGER_MILLISECONDS);
}

static void unlock_total(TtCache *cache) {
  set_lock(cache, TOTAL_BYTE, F_UNLCK);
  pthread_mutex_unlock(&cache->total_lock);
}

/* ---- Size and eviction ---- */

/* The total is followed by its complement. Negative is unknown. */
static int64_t read_total(const TtCache *cache) {
  int64_t words[2];
  bool is_whole = pread(cache->ledger, words, sizeof words, 0) == sizeof words;
  return is_whole && words[1] == ~words[0] ? words[0] : -1;
}

static bool write_total(const TtCache *cache, int64_t total) {
  int64_t words[2] = {total, ~total};
  return pwrite(cache->ledger, words, sizeof words, 0) == sizeof words;
}

typedef struct Listed {
  EntryName name;
  int64_t bytes;
  struct timespec used;
} Listed;

typedef struct Listing {
  VECTOR(Listed) entries;
  int64_t bytes;
} Listing;

static bool list_file(const TtCache *cache, const char *name, time_t drafts_until,
                      Listing *listing) {
  struct stat facts;
  if (!entry_name_starts(name) || fstatat(cache->folder, name, &facts, AT_SYMLINK_NOFOLLOW) != 0 ||
      !S_ISREG(facts.st_mode))
    return true;
  const char *rest = name + ENTRY_NAME_LENGTH;
  if (strncmp(rest, draft_mark, strlen(draft_mark)) == 0 && facts.st_mtime < drafts_until)
    (void)unlinkat(cache->folder, name, 0);
  if (*rest) return true;
  Listed listed = {.bytes = facts.st_size, .used = facts.st_mtim};
  memcpy(listed.name.text, name, sizeof listed.name.text);
  listing->bytes += listed.bytes;
  return VECTOR_PUSH(&listing->entries, listed);
}

/* Also removes the drafts from before the given time. The caller frees the entries, always. */
static TtStatus list_folder(const TtCache *cache, time_t drafts_until, Listing *out_listing) {
  *out_listing = (Listing){0};
  int descriptor = openat(cache->folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  DIR *folder = descriptor < 0 ? NULL : fdopendir(descriptor);
  if (!folder) {
    TtStatus status = status_create(TT_RUNTIME_ERROR, "cannot list the cache: %s", strerror(errno));
    if (descriptor >= 0) close(descriptor);
    return status;
  }
  bool has_memory = true;
  for (struct dirent *file; has_memory && (file = readdir(folder));)
    has_memory = list_file(cache, file->d_name, drafts_until, out_listing);
  closedir(folder);
  return has_memory ? NULL : status_no_memory();
}

static int by_last_use(const void *first, const void *second) {
  struct timespec a = ((const Listed *)first)->used, b = ((const Listed *)second)->used;
  if (a.tv_sec != b.tv_sec) return a.tv_sec < b.tv_sec ? -1 : 1;
  return (a.tv_nsec > b.tv_nsec) - (a.tv_nsec < b.tv_nsec);
}

/* Removes the entries used longest ago until the rest take less than `bytes`, as far as we may.
 * Gives the size of the rest. */
static int64_t evict(const TtCache *cache, Listing *listing, int64_t bytes) {
  Listed *entries = listing->entries.items;
  if (entries) qsort(entries, (size_t)listing->entries.count, sizeof *entries, by_last_use);
  int64_t total = listing->bytes;
  for (int i = 0; i < listing->entries.count && total >= bytes; i++)
    if (unlinkat(cache->folder, entries[i].name.text, 0) == 0 || errno == ENOENT)
      total -= entries[i].bytes;
  return total;
}

/* Counts a new entry in, if it can be made to fit. Eviction frees a fifth more than it must, so
 * that a full cache is seldom scanned. */
static bool make_room(const TtCache *cache, int64_t bytes) {
  int64_t total = read_total(cache), room = cache->most_bytes - bytes;
  if (total < 0 || total > room) {
    Listing listing;
    TtStatus status = list_folder(cache, time(NULL) - ABANDONED_DRAFT_SECONDS, &listing);
    total = listing.bytes > room ? evict(cache, &listing, room - room / 5) : listing.bytes;
    VECTOR_FREE(&listing.entries);
    tt_status_free(status);
    if (status) return false;
  }
  return total <= room && write_total(cache, total + bytes);
}

TtStatus tt_cache_usage(TtCache *cache, TtCacheUsage *out_usage) {
  Listing listing;
  TtStatus status = list_folder(cache, 0, &listing);
  bool is_writable = cache->ledger >= 0 && faccessat(cache->folder, ".", W_OK, AT_EACCESS) == 0;
  *out_usage = (TtCacheUsage){listing.entries.count, listing.bytes, is_writable};
  VECTOR_FREE(&listing.entries);
  return status;
}

TtStatus tt_cache_clear(TtCache *cache) {
  Listing listing;
  lock_total(cache);
  TtStatus status = list_folder(cache, INT64_MAX, &listing);
  int64_t left = evict(cache, &listing, 0);
  write_total(cache, status ? -1 : left);
  unlock_total(cache);
  VECTOR_FREE(&listing.entries);
  if (status || !left) return status;
  return status_create(TT_RUNTIME_ERROR,
                       "some entries are read-only or another user's, and remain");
}

/* ---- Entries ---- */

Entry cache_read(TtCache *cache, const Digest *key) {
  Entry entry = {0};
  EntryName name = entry_name(key);
  int file = openat(cache->folder, name.text, O_RDONLY | SAFELY);
  if (file < 0) return entry;
  struct stat facts;
  if (fstat(file, &facts) == 0 && S_ISREG(facts.st_mode) &&
      (cache->is_shared || !reason_for_distrust(&facts)))
    entry = entry_allocate((uint64_t)facts.st_size);
  if (read_fully(file, entry.bytes, entry.size) && entry_is_valid(entry, key))
    (void)futimens(file, NULL); /* the time of its last use */
  else
    entry_deinitialize(&entry);
  close(file);
  return entry;
}

static bool publish(TtCache *cache, const char *draft, const char *name, int64_t bytes) {
  lock_total(cache);
  bool is_done =
      make_room(cache, bytes) && renameat(cache->folder, draft, cache->folder, name) == 0;
  unlock_total(cache);
  return is_done;
}

/* There is no fsync: an entry that a power cut tears fails its checksum. */
static void keep(TtCache *cache, const Digest *key, Entry entry) {
  static atomic_uint drafts;
  if (cache->ledger < 0 || (int64_t)entry.size > cache->most_bytes) return;
  EntryName name = entry_name(key);
  char draft[NAME_MAX];
  (void)snprintf(draft, sizeof draft, "%s%s%llx-%x-%x", name.text, draft_mark,
                 (unsigned long long)time(NULL), (unsigned)getpid(), drafts++);
  int file = create_file(cache, draft);
  if (file < 0) return;
  bool is_written = write_fully(file, entry.bytes, entry.size);
  if (close(file) != 0 || !is_written || !publish(cache, draft, name.text, (int64_t)entry.size))
    (void)unlinkat(cache->folder, draft, 0);
}

Entry cache_fetch(TtCache *cache, const Digest *key) {
  Entry entry = cache_read(cache, key);
  if (entry.bytes) return entry;
  entry = bucket_get(&cache->bucket, key);
  if (entry_is_valid(entry, key))
    keep(cache, key, entry);
  else
    entry_deinitialize(&entry);
  return entry;
}

void cache_write(TtCache *cache, const Digest *key, const void *payload, size_t size) {
  Entry entry = entry_create(key, payload, size);
  if (!entry.bytes) return;
  keep(cache, key, entry);
  bucket_put(&cache->bucket, key, entry);
  entry_deinitialize(&entry);
}
