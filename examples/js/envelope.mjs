// Signing and verifying envelopes (spec/envelope.md). An error's message is the specified reason.

import { computeSha256, decodeStrict, encodeCanonical, requireTrue } from "./encoding.mjs";
import { findSignedText, KEY_BYTES } from "./keys.mjs";

const MESSAGE_TYPES = ["hello", "announce", "offer", "request", "reply", "presence", "revoke"];
const MAX_TIMESTAMP_MS = 253_402_300_799_999;
const MAX_TOPIC_LENGTH = 64;
const MAX_POW_LENGTH = 32;
const MAX_BODY_BYTES = 32_768;
const MAX_LINE_BYTES = 65_536;
const PROOF_OF_WORK_BITS = 12;

function isValidProofOfWork(signedText, pow) {
  const leadingZeroBits = Math.clz32(computeSha256(signedText, pow).readUInt32BE(0));
  return leadingZeroBits >= PROOF_OF_WORK_BITS;
}

/** Returns `fields` with a proof of work and a signature added. */
export function signEnvelope(signer, fields) {
  const signedText = encodeCanonical(fields);
  let nonce = 0;
  while (!isValidProofOfWork(signedText, String(nonce))) nonce += 1;
  return { ...fields, pow: String(nonce), sig: signer.signText(signedText) };
}

function validateFields(envelope) {
  const { v: version, from, seq, ts, type, topic, body, refs, pow, sig } = envelope;
  requireTrue(body !== undefined && !("id" in envelope) && Array.isArray(refs), "bad_shape");
  const isString = (value) => typeof value === "string";
  requireTrue([from, type, pow, sig, ...refs].every(isString), "bad_shape");
  requireTrue(topic === null || isString(topic), "bad_shape");
  requireTrue(version === 1, "bad_version");
  requireTrue(decodeStrict(from, "base64url", KEY_BYTES), "bad_from");
  requireTrue(Number.isSafeInteger(seq) && seq >= 1, "bad_seq");
  requireTrue(Number.isInteger(ts) && ts >= 0 && ts <= MAX_TIMESTAMP_MS, "bad_ts");
  requireTrue(MESSAGE_TYPES.includes(type), "bad_type");
  requireTrue(topic === null || topic.length <= MAX_TOPIC_LENGTH, "bad_type");
  requireTrue(Buffer.byteLength(encodeCanonical(envelope)) <= MAX_LINE_BYTES, "too_large");
  requireTrue(Buffer.byteLength(encodeCanonical(body)) <= MAX_BODY_BYTES, "too_large");
}

/** Verifies `envelope`, and returns a log entry: `{ envelope, digest, link }`. */
export function verifyEnvelope(envelope) {
  validateFields(envelope);
  const { sig, pow, ...signedFields } = envelope;
  const signedText = findSignedText(envelope.from, signedFields, sig);
  const powCodePoints = [...pow];
  requireTrue(powCodePoints.length <= MAX_POW_LENGTH, "bad_pow");
  // The specification reports bad_pow before bad_sig, so this check cannot rely on a signature.
  requireTrue(isValidProofOfWork(signedText ?? encodeCanonical(signedFields), pow), "bad_pow");
  requireTrue(signedText, "bad_sig");
  return {
    envelope,
    digest: computeSha256(signedText).toString("hex"),
    link: computeSha256(signedText, Buffer.from(sig, "base64url")).toString("hex"),
  };
}
