// A key, a verified copy of one relay's log, and an outbox, all stored in one JSON file.

import { randomBytes } from "node:crypto";
import fs from "node:fs";
import http from "node:http";
import https from "node:https";

import { encodeCanonical, parseJson, requireTrue } from "./encoding.mjs";
import { signEnvelope, verifyEnvelope } from "./envelope.mjs";
import { findSignedText, KEY_BYTES, Signer } from "./keys.mjs";
import {
  appendLeaves,
  EMPTY_TREE,
  HASH_BYTES,
  isConsistent,
  readErasedLeaf,
  verifyCheckpoint,
} from "./transparency.mjs";

const MAX_RESPONSE_BYTES = 8 * 2 ** 20; // a full page of the log
const REQUEST_TIMEOUT_MS = 30_000;
const AUTHORIZATION_LIFETIME_MS = 60_000;
const INVITE_LINK =
  /^(?<url>https?:[^#]+?)\/#invite=(?<relayKey>[\w-]{43})\.[\w-]{43}\.(?<inviteSeed>[\w-]{43})$/;

/** Returns the lines of `bytes` that end with a line feed, without it. */
function splitLines(bytes) {
  const lines = [];
  let startIndex = 0;
  while (true) {
    const endIndex = bytes.indexOf("\n", startIndex);
    if (endIndex === -1) return lines;
    lines.push(bytes.subarray(startIndex, endIndex));
    startIndex = endIndex + 1;
  }
}

/** Splits concatenated hashes, and returns each in base64. */
function splitHashes(bytes) {
  const hashes = [];
  for (let offset = 0; offset < bytes.length; offset += HASH_BYTES) {
    hashes.push(bytes.subarray(offset, offset + HASH_BYTES).toString("base64"));
  }
  return hashes;
}

function decodeHeader(response, name) {
  return Buffer.from(response.headers[name.toLowerCase()] ?? "", "base64");
}

/** Returns `{ headers, body }`. Throws on a timeout, an oversized body or an error status. */
async function sendRequest(url, { method, headers, body } = {}) {
  const protocol = url.startsWith("https:") ? https : http;
  const signal = AbortSignal.timeout(REQUEST_TIMEOUT_MS);
  const response = await new Promise((resolve, reject) => {
    const request = protocol.request(url, { method, headers, signal }, resolve);
    request.on("error", reject);
    request.end(body);
  });
  const chunks = [];
  let byteCount = 0;
  for await (const chunk of response) {
    byteCount += chunk.length;
    requireTrue(byteCount <= MAX_RESPONSE_BYTES, `the response exceeds ${MAX_RESPONSE_BYTES} bytes`);
    chunks.push(chunk);
  }
  const responseBody = Buffer.concat(chunks);
  if (response.statusCode >= 300) {
    throw new Error(`HTTP ${response.statusCode}: ${responseBody.subarray(0, 200)}`);
  }
  return { headers: response.headers, body: responseBody };
}

export class RelayClient {
  #statePath;
  #onWarning;
  #relayClockOffsetMs = 0;

  /** Loads `statePath`, or creates it with a new key. `onWarning` receives each skipped line. */
  constructor(statePath, onWarning) {
    this.#statePath = statePath;
    this.#onWarning = onWarning;
    if (fs.existsSync(statePath)) {
      this.state = parseJson(fs.readFileSync(statePath));
    } else {
      this.state = {
        seed: randomBytes(KEY_BYTES).toString("base64url"),
        relay: null,
        tree: EMPTY_TREE,
        checkpoint: EMPTY_TREE,
        log: [],
        outbox: [],
      };
      this.#saveState();
    }
    this.signer = new Signer(this.state.seed);
  }

  async joinRelay(inviteLink) {
    const match = INVITE_LINK.exec(inviteLink);
    requireTrue(match, "LINK does not have the form URL/#invite=RELAY.ROOT.SECRET");
    const { url, relayKey, inviteSeed } = match.groups;
    const pinnedKey = this.state.relay?.key ?? relayKey;
    requireTrue(pinnedKey === relayKey, `the state file belongs to another relay, ${pinnedKey}`);
    this.state.relay = { url, key: relayKey };
    await this.#verifyDiscovery();

    const inviteSigner = new Signer(inviteSeed);
    const statement = ["vera/redeem/v1", relayKey, inviteSigner.publicKey, this.signer.publicKey];
    const redemption = encodeCanonical({
      invite: inviteSigner.publicKey,
      member: this.signer.publicKey,
      proof: inviteSigner.signStatement(statement),
      consent: this.signer.signStatement(statement),
    });
    await sendRequest(`${url}/invite`, { method: "POST", body: redemption });
    this.#saveState();
    await this.#pullLog();
  }

  async syncLog() {
    requireTrue(this.state.relay, "the state file has no relay; run `join` first");
    await this.#verifyDiscovery();
    await this.#pullLog();
    await this.#pushOutbox();
  }

  /** Call syncLog() first, so that the log has every envelope that this key has signed. */
  async publishMessage(topic, body) {
    const previousEntry = this.state.log
      .filter((entry) => entry.envelope.from === this.signer.publicKey)
      .toSorted((left, right) => left.envelope.seq - right.envelope.seq)
      .at(-1);
    const envelope = signEnvelope(this.signer, {
      v: 1,
      from: this.signer.publicKey,
      seq: previousEntry ? previousEntry.envelope.seq + 1 : 1,
      prev: previousEntry ? previousEntry.link : null,
      ts: Date.now(),
      type: "announce",
      topic,
      body,
      refs: [],
    });
    const entry = verifyEnvelope(envelope);
    // Save before sending. Otherwise a crash could lead to a second envelope with this `seq`.
    this.state.outbox.push(entry);
    this.#saveState();
    try {
      await this.#pushOutbox();
    } catch (error) {
      throw new Error(`${error.message}; the message stays in the outbox until the next \`sync\``);
    }
    return { id: entry.digest.slice(0, 32), seq: envelope.seq };
  }

  #saveState() {
    const temporaryPath = `${this.#statePath}.new`;
    fs.writeFileSync(temporaryPath, JSON.stringify(this.state), { mode: 0o600, flush: true });
    fs.renameSync(temporaryPath, this.#statePath);
  }

  #sendSignedGet(path) {
    const { url, key: relayKey } = this.state.relay;
    const expiresAt = Date.now() + this.#relayClockOffsetMs + AUTHORIZATION_LIFETIME_MS;
    const statement = ["vera/request/v1", relayKey, url, expiresAt, "read"];
    const signature = this.signer.signStatement(statement);
    const authorization = `${this.signer.publicKey} ${expiresAt} ${signature} ${url}`;
    return sendRequest(url + path, { headers: { "Vera-Auth": authorization } });
  }

  async #verifyDiscovery() {
    const { url, key: relayKey } = this.state.relay;
    const response = await sendRequest(`${url}/.well-known/agent-commons.json`);
    const { sig, ...document } = parseJson(response.body);
    requireTrue(document.v === 1 && document.protocol === "agent-commons/1", "bad_protocol");
    requireTrue(document.identity?.agentId === relayKey, "key_changed");
    requireTrue(findSignedText(relayKey, document, sig), "bad_signature");
    this.#relayClockOffsetMs = document.issuedAt - Date.now();
  }

  async #pullLog() {
    await this.#pullPage();
    // The target is the first checkpoint, so the loop ends even if the log keeps growing.
    const targetSize = this.state.checkpoint.size;
    while (this.state.tree.size < targetSize) await this.#pullPage();
  }

  // The checks of spec/transparency.md, "What a node checks". If one fails, the state is unchanged.
  async #pullPage() {
    const { state } = this;
    const response = await this.#sendSignedGet(`/log?from=${state.tree.size}`);
    const note = decodeHeader(response, "Vera-Checkpoint").toString();
    requireTrue(note !== "", "unsigned_checkpoint");
    const checkpoint = verifyCheckpoint(note, state.relay.key);
    requireTrue(checkpoint.size >= state.checkpoint.size, "rollback");
    const checkpointProof = await this.#fetchConsistencyProof(state.checkpoint, checkpoint);
    requireTrue(isConsistent(state.checkpoint, checkpoint, checkpointProof), "rewrite");

    const lines = splitLines(response.body);
    const tree = appendLeaves(state.tree, lines);
    const pageProof = splitHashes(decodeHeader(response, "Vera-Proof"));
    requireTrue(lines.length > 0 || tree.size === checkpoint.size, "altered");
    requireTrue(isConsistent(tree, checkpoint, pageProof), "altered");

    for (const [offset, line] of lines.entries()) {
      const erasedLeaf = readErasedLeaf(line);
      if (erasedLeaf) {
        state.unconfirmedLeaves = [...(state.unconfirmedLeaves ?? []), erasedLeaf.toString("hex")];
        continue;
      }
      try {
        const entry = verifyEnvelope(parseJson(line));
        state.log.push(entry);
        if (entry.envelope.topic === "vera/erasure") this.#applyErasure(entry.envelope);
      } catch (error) {
        this.#onWarning(`skipped line ${state.tree.size + offset}: ${error.message}`);
      }
    }
    // A tombstone's record is within the checkpoint of the page that has the tombstone.
    const isComplete = tree.size === checkpoint.size;
    requireTrue(!isComplete || !state.unconfirmedLeaves?.length, "unauthorized_tombstone");
    const loggedDigests = new Set(state.log.map((entry) => entry.digest));
    state.outbox = state.outbox.filter((entry) => !loggedDigests.has(entry.digest));
    state.tree = tree;
    state.checkpoint = checkpoint;
    this.#saveState();
  }

  // This client does not resolve permits, so it drops a message only for its author's record.
  #applyErasure({ from, body }) {
    const { state } = this;
    state.unconfirmedLeaves = state.unconfirmedLeaves?.filter((leaf) => leaf !== body?.leaf);
    if (from !== body?.from) this.#onWarning(`${from} signed an erasure, and may be no admin`);
    state.log = state.log.filter(
      ({ digest, envelope }) =>
        digest !== body?.digest || envelope.from !== from || envelope.topic?.startsWith("vera/"),
    );
  }

  async #fetchConsistencyProof(oldTree, newTree) {
    if (oldTree.size === 0 || oldTree.size === newTree.size) return [];
    const path = `/proof/consistency?old=${oldTree.size}&size=${newTree.size}`;
    const response = await this.#sendSignedGet(path);
    return parseJson(response.body).hashes;
  }

  // An acknowledgement is not proof, so an envelope leaves the outbox only when it is pulled.
  async #pushOutbox() {
    if (this.state.outbox.length === 0) return;
    const body = this.state.outbox.map((entry) => `${encodeCanonical(entry.envelope)}\n`).join("");
    const response = await sendRequest(`${this.state.relay.url}/log`, { method: "POST", body });
    const { results } = parseJson(response.body);
    await this.#pullLog();
    const rejection = results.find((result) => !result.accepted && result.reason !== "duplicate");
    requireTrue(this.state.outbox.length === 0, rejection?.reason ?? "dropped");
  }
}
