// Ed25519 signatures (spec/envelope.md). Keys and signatures are in base64url.

import crypto from "node:crypto";

import { decodeStrict, encodeCanonical, encodeInObjectOrder } from "./encoding.mjs";

export const KEY_BYTES = 32;
export const SIGNATURE_BYTES = 64;

const PKCS8_PREFIX = Buffer.from("302e020100300506032b657004220420", "hex");
const FIELD_PRIME = 2n ** 255n - 19n;

export class Signer {
  #privateKey;

  constructor(seed) {
    const der = Buffer.concat([PKCS8_PREFIX, Buffer.from(seed, "base64url")]);
    this.#privateKey = crypto.createPrivateKey({ key: der, format: "der", type: "pkcs8" });
    this.publicKey = this.#privateKey.export({ format: "jwk" }).x;
  }

  signText(text) {
    return crypto.sign(null, Buffer.from(text), this.#privateKey).toString("base64url");
  }

  /** Signs a statement: the `lines`, joined by line feeds. */
  signStatement(lines) {
    return this.signText(lines.join("\n"));
  }
}

// OpenSSL accepts points that libsodium rejects: those that are not canonical, and those of order
// 1, 2, 4 or 8. The y coordinate of each of the latter is a root of this polynomial.
function isWeakPoint(pointBytes) {
  const bigEndianHex = Buffer.from(pointBytes).reverse().toString("hex");
  const y = BigInt(`0x${bigEndianHex}`) % 2n ** 255n;
  const polynomial = (y ** 3n - y) * (121665n * y ** 4n - 243332n * y ** 2n + 121666n);
  return y >= FIELD_PRIME || polynomial % FIELD_PRIME === 0n;
}

export function isValidSignature(publicKey, text, signature) {
  const keyBytes = decodeStrict(publicKey, "base64url", KEY_BYTES);
  const signatureBytes = decodeStrict(signature, "base64url", SIGNATURE_BYTES);
  if (keyBytes === null || signatureBytes === null) return false;
  // The first half of a signature is the point R.
  if (isWeakPoint(keyBytes) || isWeakPoint(signatureBytes.subarray(0, KEY_BYTES))) return false;
  const jwk = { kty: "OKP", crv: "Ed25519", x: publicKey };
  return crypto.verify(null, Buffer.from(text), { key: jwk, format: "jwk" }, signatureBytes);
}

/** Returns the form of `value` (C or J) that `signature` covers, or undefined if neither. */
export function findSignedText(publicKey, value, signature) {
  const candidates = [encodeCanonical(value), encodeInObjectOrder(value)];
  return candidates.find((text) => isValidSignature(publicKey, text, signature));
}
