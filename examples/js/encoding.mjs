// Canonical JSON, strict base64 and SHA-256 (spec/envelope.md). This module does no IO.

import { createHash } from "node:crypto";

const MAX_DEPTH = 64;
const UTF8_DECODER = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });
const JSON_STRING = /"(?:[^"\\]|\\.)*"/g;
const UNSIGNED_NUMBER = /\d[\d.eE+-]*/g;

/** Throws an Error with `message` if `condition` is falsy. */
export function requireTrue(condition, message) {
  if (!condition) throw new Error(message);
}

/** Returns the SHA-256 of the concatenated `parts`: strings, buffers or arrays of bytes. */
export function computeSha256(...parts) {
  const hash = createHash("sha256");
  for (const part of parts) hash.update(Buffer.from(part));
  return hash.digest();
}

/** Returns the bytes of `text`, or null unless it is the canonical encoding of `byteLength` bytes. */
export function decodeStrict(text, encoding, byteLength) {
  if (typeof text !== "string") return null;
  // Buffer.from skips invalid characters, so the result is encoded again and compared.
  const bytes = Buffer.from(text, encoding);
  return bytes.length === byteLength && bytes.toString(encoding) === text ? bytes : null;
}

export function parseJson(bytes) {
  return JSON.parse(UTF8_DECODER.decode(bytes));
}

/** Returns the form C of `value`: RFC 8785, which sorts keys by UTF-16 unit as sort() does. */
export function encodeCanonical(value) {
  return serializeValue(value, (object) => Object.keys(object).sort());
}

/** Returns the form J of `value`: C, but with integer keys first, as in a JavaScript object. */
export function encodeInObjectOrder(value) {
  return serializeValue(value, (object) => {
    const sortedEntries = Object.keys(object).sort().map((key) => [key, null]);
    return Object.keys(Object.fromEntries(sortedEntries));
  });
}

function serializeValue(value, listKeys, depth = 1) {
  if (typeof value === "number") requireTrue(Number.isFinite(value), "bad_json");
  if (typeof value === "string") requireTrue(value.isWellFormed(), "bad_json");
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  requireTrue(depth <= MAX_DEPTH, "bad_shape");
  const serializeChild = (child) => serializeValue(child, listKeys, depth + 1);
  if (Array.isArray(value)) return `[${value.map(serializeChild).join(",")}]`;
  const members = listKeys(value).map(
    (key) => `${serializeChild(key)}:${serializeChild(value[key])}`,
  );
  return `{${members.join(",")}}`;
}

/** Parses JSON that is about to be signed. Throws if parsing would drop a key or round a number. */
export function parseLosslessJson(text) {
  const value = JSON.parse(text);
  const hasAllMembers = countMembers(text) === countMembers(encodeCanonical(value));
  requireTrue(hasAllMembers, "the JSON has a duplicate key");
  for (const [literal] of removeStrings(text).matchAll(UNSIGNED_NUMBER)) {
    const parsedLiteral = String(Number(literal));
    const isExact = getSignificantDigits(literal) === getSignificantDigits(parsedLiteral);
    requireTrue(isExact, `the number ${literal} becomes ${parsedLiteral} as a double`);
  }
  return value;
}

function removeStrings(json) {
  return json.replace(JSON_STRING, "");
}

/** Counts the members of all objects in `json`. Each has one colon outside the strings. */
function countMembers(json) {
  return removeStrings(json).split(":").length - 1;
}

function getSignificantDigits(numberLiteral) {
  const [mantissa] = numberLiteral.toLowerCase().split("e");
  return mantissa.replace(".", "").replace(/^0+|0+$/g, "");
}
