#include "base/protobuf.h"

#include <string.h>

typedef enum WireType { VARINT = 0, FIXED_64 = 1, DELIMITED = 2, FIXED_32 = 5 } WireType;

typedef struct Field {
  uint64_t id;
  WireType type;
  Bytes contents;
} Field;

bool bytes_equal(Bytes bytes, const char *string) {
  return bytes.size == strlen(string) && (!bytes.size || !memcmp(bytes.data, string, bytes.size));
}

Bytes bytes_after(Bytes bytes, const char *string) {
  size_t length = strlen(string);
  for (size_t end = length; end <= bytes.size; end++)
    if (bytes.data[end - length] == *string && !memcmp(bytes.data + end - length, string, length))
      return (Bytes){bytes.data + end, bytes.size - end};
  return (Bytes){0};
}

static bool take_bytes(Bytes *rest, uint64_t size, Bytes *out_bytes) {
  if (!rest->data || size > rest->size) return false;
  *out_bytes = (Bytes){rest->data, size};
  *rest = (Bytes){rest->data + size, rest->size - size};
  return true;
}

static bool take_varint(Bytes *rest, uint64_t *out_number) {
  *out_number = 0;
  Bytes byte;
  for (int shift = 0; shift < 64 && take_bytes(rest, 1, &byte); shift += 7) {
    *out_number |= (uint64_t)(*byte.data & 0x7f) << shift;
    if (!(*byte.data & 0x80)) return true;
  }
  return false;
}

static bool take_field(Bytes *rest, Field *out_field) {
  uint64_t tag, number;
  if (!take_varint(rest, &tag)) return false;
  *out_field = (Field){tag >> 3, (WireType)(tag & 7), *rest};
  switch (out_field->type) {
    case VARINT:
      if (!take_varint(rest, &number)) return false;
      out_field->contents.size -= rest->size;
      return true;
    case DELIMITED:
      return take_varint(rest, &number) && take_bytes(rest, number, &out_field->contents);
    case FIXED_64: return take_bytes(rest, 8, &out_field->contents);
    case FIXED_32: return take_bytes(rest, 4, &out_field->contents);
  }
  return false;
}

static bool next_field(ProtoWalk *walk, Field *out_field) {
  while (take_field(&walk->rest, out_field))
    if (out_field->id == (uint64_t)walk->field) return true;
  walk->rest = (Bytes){0};
  return false;
}

bool proto_next_bytes(ProtoWalk *walk, Bytes *out_bytes) {
  Field field;
  if (!next_field(walk, &field) || field.type != DELIMITED) return false;
  *out_bytes = field.contents;
  return true;
}

bool proto_next_number(ProtoWalk *walk, int64_t *out_number) {
  for (Field field; !walk->packed.size; walk->packed = field.contents)
    if (!next_field(walk, &field) || (field.type != VARINT && field.type != DELIMITED))
      return false;
  uint64_t number;
  if (!take_varint(&walk->packed, &number)) return false;
  *out_number = (int64_t)number;
  return true;
}

Bytes proto_bytes(Bytes message, int field) {
  ProtoWalk walk = proto_walk(message, field);
  Bytes bytes;
  return proto_next_bytes(&walk, &bytes) ? bytes : (Bytes){0};
}

int64_t proto_number(Bytes message, int field) {
  ProtoWalk walk = proto_walk(message, field);
  int64_t number;
  return proto_next_number(&walk, &number) ? number : 0;
}

bool proto_is_whole(Bytes message) {
  for (Field field; message.size;)
    if (!take_field(&message, &field)) return false;
  return true;
}
