/* Reads protobuf's wire format in place. It never reads outside the bytes that it is given. */
#ifndef TT_BASE_PROTOBUF_H
#define TT_BASE_PROTOBUF_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct Bytes {
  const char *data;
  size_t size;
} Bytes;

bool bytes_equal(Bytes bytes, const char *string);

/* What follows the first occurrence of the string. Its data is NULL if there is none. */
Bytes bytes_after(Bytes bytes, const char *string);

/* Walks the occurrences of one field of a message. A walk ends at the first malformed field. */
typedef struct ProtoWalk {
  Bytes rest;
  int field;
  Bytes packed; /* numbers not given yet */
} ProtoWalk;

static inline ProtoWalk proto_walk(Bytes message, int field) {
  return (ProtoWalk){.rest = message, .field = field};
}
bool proto_next_bytes(ProtoWalk *walk, Bytes *out_bytes);     /* a string or a message */
bool proto_next_number(ProtoWalk *walk, int64_t *out_number); /* a varint, packed or not */

/* The first occurrence. A missing field is empty or zero, as protobuf has it. */
Bytes proto_bytes(Bytes message, int field);
int64_t proto_number(Bytes message, int field);

/* Whether the message is a whole number of fields. Does not look inside them. */
bool proto_is_whole(Bytes message);

#endif
