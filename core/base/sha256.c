#include "base/sha256.h"

#include <string.h>

/* The fractions of the cube roots of the first primes. */
static const uint32_t round_constants[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

Sha256 sha256_begin(void) {
  return (Sha256){.state = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c,
                            0x1f83d9ab, 0x5be0cd19}};
}

static uint32_t rotate(uint32_t word, int bits) { return word >> bits | word << (32 - bits); }

static void expand(const unsigned char *block, uint32_t *out_words) {
  for (int i = 0; i < 16; i++, block += 4)
    out_words[i] = (uint32_t)block[0] << 24 | block[1] << 16 | block[2] << 8 | block[3];
  for (int i = 16; i < 64; i++) {
    uint32_t early = out_words[i - 15], late = out_words[i - 2];
    out_words[i] = out_words[i - 16] + (rotate(early, 7) ^ rotate(early, 18) ^ early >> 3) +
                   out_words[i - 7] + (rotate(late, 17) ^ rotate(late, 19) ^ late >> 10);
  }
}

static void compress(uint32_t *state, const unsigned char *block) {
  uint32_t words[64];
  expand(block, words);
  uint32_t a = state[0], b = state[1], c = state[2], d = state[3];
  uint32_t e = state[4], f = state[5], g = state[6], h = state[7];
  for (int i = 0; i < 64; i++) {
    uint32_t choice = (e & f) ^ (~e & g), majority = (a & b) ^ (a & c) ^ (b & c);
    uint32_t first =
        h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + choice + round_constants[i] + words[i];
    uint32_t second = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + majority;
    h = g, g = f, f = e, e = d + first;
    d = c, c = b, b = a, a = first + second;
  }
  uint32_t mixed[8] = {a, b, c, d, e, f, g, h};
  for (int i = 0; i < 8; i++) state[i] += mixed[i];
}

void sha256_add(Sha256 *hash, const void *bytes, size_t size) {
  for (const unsigned char *next = bytes; size;) {
    size_t filled = hash->size % sizeof hash->block, room = sizeof hash->block - filled;
    size_t taken = size < room ? size : room;
    memcpy(hash->block + filled, next, taken);
    if (taken == room) compress(hash->state, hash->block);
    hash->size += taken;
    next += taken;
    size -= taken;
  }
}

static void add_big_endian(Sha256 *hash, uint64_t number) {
  for (int shift = 56; shift >= 0; shift -= 8)
    sha256_add(hash, &(unsigned char){(unsigned char)(number >> shift)}, 1);
}

Digest sha256_end(Sha256 *hash) {
  uint64_t bits = hash->size * 8;
  sha256_add(hash, "\x80", 1);
  while ((hash->size + sizeof bits) % sizeof hash->block) sha256_add(hash, "", 1);
  add_big_endian(hash, bits);
  Digest digest;
  for (int i = 0; i < 32; i++)
    digest.bytes[i] = (unsigned char)(hash->state[i / 4] >> (24 - i % 4 * 8));
  return digest;
}

void sha256_add_field(Sha256 *hash, const void *bytes, size_t size) {
  add_big_endian(hash, size);
  sha256_add(hash, bytes, size);
}

Digest sha256_of(const void *bytes, size_t size) {
  Sha256 hash = sha256_begin();
  sha256_add(&hash, bytes, size);
  return sha256_end(&hash);
}
