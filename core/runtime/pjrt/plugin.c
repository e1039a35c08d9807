#include "runtime/pjrt/plugin.h"

#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/memory.h"

/* Has every function that we call, and takes the arguments as our header lays them out. */
enum { OLDEST_API_MINOR = 54 };

static TtCode code_of(PJRT_Error_Code code) {
  return code == PJRT_Error_Code_UNIMPLEMENTED ? TT_NOT_IMPLEMENTED : TT_RUNTIME_ERROR;
}

static void destroy_error(const PJRT_Api *api, PJRT_Error *error) {
  PJRT_ARGS(Error_Destroy, args, .error = error);
  if (error) api->PJRT_Error_Destroy(&args);
}

TtStatus plugin_status(const PJRT_Api *api, PJRT_Error *error) {
  if (!error) return NULL;
  PJRT_ARGS(Error_GetCode, code, .error = error, .code = PJRT_Error_Code_UNKNOWN);
  destroy_error(api, api->PJRT_Error_GetCode(&code));
  PJRT_ARGS(Error_Message, message, .error = error);
  api->PJRT_Error_Message(&message);
  int length = message.message_size < INT_MAX ? (int)message.message_size : INT_MAX;
  TtStatus status = status_create(code_of(code.code), "%.*s", length, message.message);
  destroy_error(api, error);
  /* The CPU plugin passes a failed allocation on as an internal error of the launch. */
  if (code.code == PJRT_Error_Code_RESOURCE_EXHAUSTED ||
      strstr(tt_status_message(status), "Out of memory")) {
    TtStatus exhausted =
        status_create(TT_OUT_OF_MEMORY, DEVICE_IS_FULL " %s", tt_status_message(status));
    tt_status_free(status);
    return exhausted;
  }
  return status;
}

TtStatus plugin_lacks(const char *function) {
  return status_create(TT_NOT_IMPLEMENTED, "the PJRT plugin has no %s", function);
}

/* ---- Looking at the file ---- */

static bool read_at(int file, void *out_bytes, size_t size, uint64_t offset) {
  return offset <= INT64_MAX && pread(file, out_bytes, size, (off_t)offset) == (ssize_t)size;
}

/* dlopen maps a truncated library without complaint, and the process then dies of SIGBUS. */
static bool has_all_segments(int file, const Elf64_Ehdr *header, uint64_t file_size) {
  for (unsigned i = 0; i < header->e_phnum; i++) {
    Elf64_Phdr segment;
    if (!read_at(file, &segment, sizeof segment, header->e_phoff + i * sizeof segment) ||
        segment.p_offset > file_size || segment.p_filesz > file_size - segment.p_offset)
      return false;
  }
  return true;
}

static bool is_libtpu_symbol(const char *name) {
  return strcmp(name, "GetLibtpuSdkApi") == 0 || strcmp(name, "TfTpu_Initialize") == 0;
}

static TtStatus find_libtpu_symbol(int file, const Elf64_Shdr *table, bool *out_found) {
  char *names = memory_zeroed(table->sh_size + 1);
  if (!names) return status_no_memory();
  if (read_at(file, names, table->sh_size, table->sh_offset))
    for (size_t at = 0; at < table->sh_size; at += strlen(names + at) + 1)
      *out_found |= is_libtpu_symbol(names + at);
  memory_free(names);
  return NULL;
}

static TtStatus inspect_file(int file, bool *out_is_libtpu) {
  struct stat facts;
  Elf64_Ehdr header;
  if (fstat(file, &facts) != 0 || !S_ISREG(facts.st_mode))
    return status_create(TT_RUNTIME_ERROR, "it is not a file");
  if (!read_at(file, &header, sizeof header, 0) || memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 ||
      header.e_ident[EI_CLASS] != ELFCLASS64)
    return status_create(TT_RUNTIME_ERROR, "it is not a 64-bit shared library");
  if (!has_all_segments(file, &header, (uint64_t)facts.st_size))
    return status_create(TT_RUNTIME_ERROR, "the file is truncated; install it again");
  for (unsigned i = 0; i < header.e_shnum; i++) {
    Elf64_Shdr section;
    if (!read_at(file, &section, sizeof section, header.e_shoff + i * sizeof section))
      return status_create(TT_RUNTIME_ERROR, "the file is truncated; install it again");
    bool names_exports = section.sh_type == SHT_STRTAB && (section.sh_flags & SHF_ALLOC);
    if (names_exports && section.sh_size < (uint64_t)facts.st_size)
      TRY(find_libtpu_symbol(file, &section, out_is_libtpu));
  }
  return NULL;
}

static TtStatus with_path(TtStatus status, const char *path) {
  return status_prefix(status, "cannot load the PJRT plugin '%s'", path);
}

TtStatus plugin_inspect(const char *path, bool *out_is_libtpu) {
  *out_is_libtpu = false;
  if (!path || !*path) return status_create(TT_RUNTIME_ERROR, "the PJRT plugin's path is empty");
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return with_path(status_create(TT_RUNTIME_ERROR, "%s", strerror(errno)), path);
  TtStatus status = inspect_file(file, out_is_libtpu);
  close(file);
  return with_path(status, path);
}

/* ---- Loading ---- */

static TtStatus check_version(const PJRT_Api *api) {
  int major = api->pjrt_api_version.major_version, minor = api->pjrt_api_version.minor_version;
  if (major != PJRT_API_MAJOR || minor < OLDEST_API_MINOR)
    return status_create(TT_RUNTIME_ERROR,
                         "it has PJRT API version %d.%d, but %d.%d or a later %d.x is needed",
                         major, minor, PJRT_API_MAJOR, OLDEST_API_MINOR, PJRT_API_MAJOR);
  if (api->struct_size < PJRT_STRUCT_SIZE(PJRT_Api, PJRT_Executable_GetCompiledMemoryStats) ||
      !api->PJRT_Error_Destroy || !api->PJRT_Error_Message || !api->PJRT_Error_GetCode)
    return status_create(TT_RUNTIME_ERROR, "its table of PJRT functions is incomplete");
  return NULL;
}

static TtStatus open_library(const char *path, const PJRT_Api **out_api) {
  /* Given a bare name, dlopen would search for another file than the one we inspected. */
  char whole_path[PATH_MAX];
  if (!realpath(path, whole_path)) return status_create(TT_RUNTIME_ERROR, "%s", strerror(errno));
  void *library = dlopen(whole_path, RTLD_NOW | RTLD_LOCAL);
  if (!library) return status_create(TT_RUNTIME_ERROR, "%s", dlerror());
  const PJRT_Api *(*get_api)(void) = (const PJRT_Api *(*)(void))dlsym(library, "GetPjrtApi");
  if (!get_api) return status_create(TT_RUNTIME_ERROR, "it does not export GetPjrtApi");
  *out_api = get_api();
  if (!*out_api) return status_create(TT_RUNTIME_ERROR, "its GetPjrtApi returned nothing");
  return check_version(*out_api);
}

/* The open device and the offline compiler may share one libtpu. */
static TtStatus initialize_once(const PJRT_Api *api) {
  static VECTOR(const void *) initialized;
  for (int i = 0; i < initialized.count; i++)
    if (initialized.items[i] == api) return NULL;
  if (!VECTOR_RESERVE(&initialized, initialized.count + 1)) return status_no_memory();
  PJRT_ARGS(Plugin_Initialize, args, .extension_start = NULL);
  TRY(PJRT_CALL(api, Plugin_Initialize, &args));
  initialized.items[initialized.count++] = api;
  return NULL;
}

/* libtpu installs handlers as it starts. It may keep only those for signals that the program has
 * left alone and that nobody sends to end it. */
typedef struct Handlers {
  struct sigaction of[NSIG];
} Handlers;

static void save_handlers(Handlers *out_handlers) {
  *out_handlers = (Handlers){0};
  for (int number = 1; number < NSIG; number++) sigaction(number, NULL, &out_handlers->of[number]);
}

static void restore_handlers(const Handlers *handlers) {
  for (int number = 1; number < NSIG; number++)
    if (handlers->of[number].sa_handler != SIG_DFL || number == SIGTERM || number == SIGINT ||
        number == SIGHUP)
      sigaction(number, &handlers->of[number], NULL);
}

TtStatus plugin_load(const char *path, const PJRT_Api **out_api) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&lock);
  Handlers handlers;
  save_handlers(&handlers);
  TtStatus status = open_library(path, out_api);
  if (!status) status = initialize_once(*out_api);
  restore_handlers(&handlers);
  pthread_mutex_unlock(&lock);
  return with_path(status, path);
}

TtStatus plugin_create_client(const PJRT_Api *api, const PJRT_NamedValue *options, size_t count,
                              PJRT_Client **out_client) {
  PJRT_ARGS(Client_Create, args, .create_options = options, .num_options = count);
  Handlers handlers;
  save_handlers(&handlers);
  TtStatus status = PJRT_CALL(api, Client_Create, &args);
  restore_handlers(&handlers);
  if (!status) *out_client = args.client;
  return status;
}

/* ---- Arguments ---- */

static PJRT_NamedValue named(const char *name, PJRT_NamedValue_Type type, size_t size) {
  return (PJRT_NamedValue){.struct_size = PJRT_NamedValue_STRUCT_SIZE,
                           .name = name,
                           .name_size = strlen(name),
                           .type = type,
                           .value_size = size};
}

PJRT_NamedValue named_string(const char *name, const char *value) {
  PJRT_NamedValue option = named(name, PJRT_NamedValue_kString, strlen(value));
  option.string_value = value;
  return option;
}

PJRT_NamedValue named_bool(const char *name, bool value) {
  PJRT_NamedValue option = named(name, PJRT_NamedValue_kBool, 1);
  option.bool_value = value;
  return option;
}

PJRT_NamedValue named_int(const char *name, int64_t value) {
  PJRT_NamedValue option = named(name, PJRT_NamedValue_kInt64, 1);
  option.int64_value = value;
  return option;
}

PJRT_NamedValue named_float(const char *name, float value) {
  PJRT_NamedValue option = named(name, PJRT_NamedValue_kFloat, 1);
  option.float_value = value;
  return option;
}

PJRT_NamedValue named_ints(const char *name, const int64_t *values, size_t count) {
  PJRT_NamedValue option = named(name, PJRT_NamedValue_kInt64List, count);
  option.int64_array_value = values;
  return option;
}

PJRT_Program program_from_text(const char *text, size_t size) {
  return (PJRT_Program){.struct_size = PJRT_Program_STRUCT_SIZE,
                        .code = (char *)text,
                        .code_size = size,
                        .format = "mlir",
                        .format_size = strlen("mlir")};
}

int64_t plugin_peak_bytes(const PJRT_Executable_GetCompiledMemoryStats_Args *stats) {
  return stats->argument_size_in_bytes + stats->output_size_in_bytes - stats->alias_size_in_bytes +
         stats->temp_size_in_bytes + stats->generated_code_size_in_bytes;
}
