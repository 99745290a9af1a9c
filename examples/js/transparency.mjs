// Checkpoints and RFC 6962 Merkle trees (spec/transparency.md). Hashes are in base64.

import { computeSha256, decodeStrict, requireTrue } from "./encoding.mjs";
import { isValidSignature, SIGNATURE_BYTES } from "./keys.mjs";

export const HASH_BYTES = 32;

const KEY_ID_BYTES = 4;
const ED25519_ALGORITHM = [1];
const LEAF_PREFIX = [0];
const NODE_PREFIX = [1];
// The line that replaces an erased one (spec/erasure.md).
const TOMBSTONE =
  /^\{"erased":"[\w-]{43}","from":"[\w-]{43}","leaf":"(?<leaf>[\w-]{43})","link":"[\w-]{43}","seq":\d+\} *$/;
const EMPTY_ROOT = computeSha256().toString("base64");

/** A tree's `frontier` has the root of one complete subtree for each 1 bit of its `size`. */
export const EMPTY_TREE = { size: 0, root: EMPTY_ROOT, frontier: [] };

function isHash(text) {
  return decodeStrict(text, "base64", HASH_BYTES) !== null;
}

/** Verifies that `relayKey` has signed the checkpoint `note`, and returns `{ size, root }`. */
export function verifyCheckpoint(note, relayKey) {
  const expectedOrigin = `vera/${relayKey}`;
  const textLength = note.lastIndexOf("\n\n") + 1;
  const signedText = note.slice(0, textLength);
  const signatureLines = note.slice(textLength + 1).split("\n");
  const keyBytes = Buffer.from(relayKey, "base64url");
  const keyHash = computeSha256(expectedOrigin, "\n", ED25519_ALGORITHM, keyBytes);
  const keyId = keyHash.subarray(0, KEY_ID_BYTES);

  function isRelaySignature(line) {
    const [marker, signerName, encodedData] = line.split(" ");
    if (marker !== "\u2014" || signerName !== expectedOrigin) return false;
    const data = decodeStrict(encodedData, "base64", KEY_ID_BYTES + SIGNATURE_BYTES);
    if (data === null || !data.subarray(0, KEY_ID_BYTES).equals(keyId)) return false;
    const signature = data.subarray(KEY_ID_BYTES).toString("base64url");
    return isValidSignature(relayKey, signedText, signature);
  }

  requireTrue(signatureLines.some(isRelaySignature), "bad_note_signature");
  const [origin, sizeText, root] = signedText.split("\n");
  const size = Number(sizeText);
  const isValidSize = /^(0|[1-9]\d*)$/.test(sizeText) && Number.isSafeInteger(size);
  requireTrue(origin === expectedOrigin && isValidSize && isHash(root), "bad_note_signature");
  return { size, root };
}

function hashChildren(leftHash, rightHash) {
  const children = [leftHash, rightHash].map((hash) => Buffer.from(hash, "base64"));
  return computeSha256(NODE_PREFIX, ...children).toString("base64");
}

/** Returns the leaf hash that `line` stands for if it is a tombstone, and otherwise null. */
export function readErasedLeaf(line) {
  const match = TOMBSTONE.exec(line.toString("latin1"));
  return match && Buffer.from(match.groups.leaf, "base64url");
}

function hashLeaf(line) {
  return (readErasedLeaf(line) ?? computeSha256(LEAF_PREFIX, line)).toString("base64");
}

/** Returns a copy of `tree` with `leaves` appended. */
export function appendLeaves(tree, leaves) {
  let size = tree.size;
  const frontier = [...tree.frontier];
  for (const leaf of leaves) {
    let hash = hashLeaf(leaf);
    // Each trailing 1 bit of `size` is a subtree that merges with the new one.
    for (let bits = size; bits % 2 === 1; bits = Math.floor(bits / 2)) {
      hash = hashChildren(frontier.pop(), hash);
    }
    frontier.push(hash);
    size += 1;
  }
  if (size === 0) return EMPTY_TREE;
  const root = frontier.reduceRight((rightHash, leftHash) => hashChildren(leftHash, rightHash));
  return { size, root, frontier };
}

/** Returns whether `proof` shows that `oldTree` is a prefix of `newTree` (RFC 6962, 2.1.2). */
export function isConsistent(oldTree, newTree, proof) {
  if (oldTree.size === 0) return oldTree.root === EMPTY_ROOT;
  if (oldTree.size > newTree.size) return false;
  const unusedHashes = [...proof];
  if (!unusedHashes.every(isHash)) return false;
  // If the proof is too short, the empty string makes the computed roots wrong.
  const popHash = () => unusedHashes.pop() ?? "";

  // Returns the roots of a subtree of `newSize` leaves and of its first `oldSize` leaves.
  function computeRoots(oldSize, newSize, isLeftmost) {
    if (oldSize === newSize) {
      const root = isLeftmost ? oldTree.root : popHash();
      return { oldRoot: root, newRoot: root };
    }
    let leftSize = 1;
    while (leftSize * 2 < newSize) leftSize *= 2;
    const siblingHash = popHash();
    if (oldSize <= leftSize) {
      const left = computeRoots(oldSize, leftSize, isLeftmost);
      return { oldRoot: left.oldRoot, newRoot: hashChildren(left.newRoot, siblingHash) };
    }
    const right = computeRoots(oldSize - leftSize, newSize - leftSize, false);
    return {
      oldRoot: hashChildren(siblingHash, right.oldRoot),
      newRoot: hashChildren(siblingHash, right.newRoot),
    };
  }

  const { oldRoot, newRoot } = computeRoots(oldTree.size, newTree.size, true);
  return unusedHashes.length === 0 && oldRoot === oldTree.root && newRoot === newTree.root;
}
