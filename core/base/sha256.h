/* SHA-256, as in FIPS 180-4. */
#ifndef TT_BASE_SHA256_H
#define TT_BASE_SHA256_H

#include <stddef.h>
#include <stdint.h>

typedef struct Digest {
  unsigned char bytes[32];
} Digest;

typedef struct Sha256 {
  uint32_t state[8];
  uint64_t size;
  unsigned char block[64];
} Sha256;

Sha256 sha256_begin(void);
void sha256_add(Sha256 *hash, const void *bytes, size_t size);
Digest sha256_end(Sha256 *hash);

/* Adds the size too, so that no two lists of fields give the same stream. */
void sha256_add_field(Sha256 *hash, const void *bytes, size_t size);

Digest sha256_of(const void *bytes, size_t size);

#endif
