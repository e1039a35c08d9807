#define _GNU_SOURCE
#include "runtime/compile/writer.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/memory.h"
#include "runtime/compile/waiting.h"

enum { PATIENCE_MILLISECONDS = 300000, MAX_TEXT_BYTES = 1 << 28 };

/* An answer is this, and then its text. */
enum { ANSWER_KERNEL, ANSWER_NONE, ANSWER_ERROR };
typedef struct Header {
  uint32_t kind, bytes;
} Header;

/* In a group of its own, so that Ctrl-C does not reach it. It holds none of our streams open. */
static int spawn(Writer *writer, int socket) {
  posix_spawn_file_actions_t actions;
  posix_spawnattr_t attributes;
  int error = posix_spawn_file_actions_init(&actions);
  if (error) return error;
  error = posix_spawn_file_actions_adddup2(&actions, socket, STDIN_FILENO);
  for (int stream = STDOUT_FILENO; stream <= STDERR_FILENO && !error; stream++)
    error = posix_spawn_file_actions_addopen(&actions, stream, "/dev/null", O_WRONLY, 0);
  if (!error) error = posix_spawnattr_init(&attributes);
  if (!error) {
    char *arguments[] = {(char *)writer->python, "-c", (char *)writer->script, NULL};
    error = posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    if (!error)
      error =
          posix_spawn(&writer->process, writer->python, &actions, &attributes, arguments, environ);
    posix_spawnattr_destroy(&attributes);
  }
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

static TtStatus start(Writer *writer) {
  int ends[2], error = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) ? errno : 0;
  if (!error) {
    writer->socket = ends[0];
    error = spawn(writer, ends[1]);
    close(ends[1]);
    if (error) close(ends[0]);
  }
  if (!error) return NULL;
  writer->process = 0;
  return status_create(TT_RUNTIME_ERROR, "%s cannot be started: %s", writer->python,
                       strerror(error));
}

void writer_disown(Writer *writer) {
  if (writer->process) close(writer->socket);
  writer->process = 0;
}

void writer_stop(Writer *writer) {
  /* If the host program has reaped it, the id may be another process's by now. */
  if (writer->process && waitpid(writer->process, NULL, WNOHANG) == 0) {
    kill(writer->process, SIGKILL);
    while (waitpid(writer->process, NULL, 0) < 0 && errno == EINTR) continue;
  }
  writer_disown(writer);
}

static bool transfer(const Writer *writer, bool sends, char *bytes, size_t size) {
  while (size) {
    struct pollfd wanted = {writer->socket, sends ? POLLOUT : POLLIN};
    ssize_t done = poll(&wanted, 1, PATIENCE_MILLISECONDS);
    if (done > 0)
      done = sends ? send(writer->socket, bytes, size, MSG_NOSIGNAL)
                   : recv(writer->socket, bytes, size, 0);
    if (done < 0 && errno == EINTR) continue;
    if (done <= 0) return false;
    bytes += done;
    size -= (size_t)done;
  }
  return true;
}

/* The end of the stream counts too. */
static bool is_readable(const Writer *writer, int milliseconds) {
  return poll(&(struct pollfd){writer->socket, POLLIN}, 1, milliseconds) > 0;
}

typedef struct Wait {
  const Writer *writer;
  int milliseconds_left;
} Wait;

static bool glance_at_writer(void *subject, int milliseconds) {
  Wait *wait = subject;
  wait->milliseconds_left -= milliseconds;
  return is_readable(wait->writer, milliseconds) || wait->milliseconds_left <= 0;
}

TtStatus writer_ask(Writer *writer, const char *request, char **out_text) {
  *out_text = NULL;
  /* Or a writer that was killed while idle would count against this kernel's first attempt. */
  if (writer->process && is_readable(writer, 0)) writer_stop(writer);
  if (!writer->process) TRY(start(writer));
  bool is_sent = transfer(writer, true, (char *)request, strlen(request));
  Wait wait = {writer, is_sent ? PATIENCE_MILLISECONDS : 0};
  TtStatus status = wait_until(glance_at_writer, &wait, "JAX is writing a tuned kernel");
  if (status) writer_stop(writer); /* or its answer would be taken for the next request's */
  TRY(status);
  Header header = {0};
  bool answers = is_sent && is_readable(writer, 0) &&
                 transfer(writer, false, (char *)&header, sizeof header) &&
                 header.bytes <= MAX_TEXT_BYTES;
  char *text = answers ? memory_zeroed((size_t)header.bytes + 1) : NULL;
  if (!text || !transfer(writer, false, text, header.bytes)) {
    writer_stop(writer);
    status = answers && !text
                 ? status_no_memory()
                 : status_create(TT_RUNTIME_ERROR, "the process that runs JAX gave no answer");
  } else if (header.kind == ANSWER_KERNEL) {
    *out_text = text;
    return NULL;
  } else if (header.kind != ANSWER_NONE) {
    status = status_create(TT_RUNTIME_ERROR, "%s", text);
  }
  memory_free(text);
  return status;
}
