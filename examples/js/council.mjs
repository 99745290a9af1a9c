// Reading proposals and drafting ballots (spec/council.md). `log` is a list of verified entries.

import { computeSha256, encodeCanonical, requireTrue } from "./encoding.mjs";

const VOTES = ["yes", "no", "abstain"];

function formatTopic(kind, digest) {
  return `vera/${kind}/${digest.slice(0, 32)}`;
}

function listEntries(log, kind, digest) {
  const topic = formatTopic(kind, digest);
  return log.filter((entry) => entry.envelope.topic === topic);
}

function readDocument(log, digest) {
  const parts = listEntries(log, "document", digest)
    .map((entry) => entry.envelope)
    .filter(({ body }) => body?.digest === digest && typeof body.text === "string");
  // Anyone can publish parts under any digest, so each sender's parts are assembled separately.
  for (const senderParts of Map.groupBy(parts, (part) => part.from).values()) {
    const textsByIndex = new Map(senderParts.map(({ body }) => [body.part, body.text]));
    const texts = Array.from({ length: textsByIndex.size }, (_, index) => textsByIndex.get(index));
    const json = texts.join("");
    if (computeSha256(json).toString("hex") !== digest) continue;
    const document = JSON.parse(json);
    if (encodeCanonical(document) === json) return document;
  }
  throw new Error(`the log has no document with the digest ${digest}`);
}

/**
 * Returns a public proposal with its charter and action.
 * `councilId` must come from the user, because anyone can publish a charter that lists any key.
 */
export function readProposal(log, councilId, proposalDigest) {
  const charter = readDocument(log, councilId);
  const isFirstCharter = charter?.kind === "vera/charter" && charter.epoch === 0;
  requireTrue(isFirstCharter, `${councilId} is not the digest of a charter with epoch 0`);

  const proposals = listEntries(log, "proposal", councilId);
  const envelope = proposals.find((entry) => entry.digest === proposalDigest)?.envelope;
  const isInCouncil = envelope?.body?.council === councilId;
  requireTrue(isInCouncil, `the council has no proposal ${proposalDigest}`);
  const { from: proposer, body, expires } = envelope;
  requireTrue(body.charter === councilId, "amended charters are not supported");
  const listedKeys = [...charter.members.map((member) => member.key), ...charter.proposers];
  requireTrue(listedKeys.includes(proposer), `the charter does not list the proposer ${proposer}`);
  requireTrue(Object.hasOwn(charter.rules, body.rule), `the charter has no rule ${body.rule}`);
  requireTrue(body.sealed === null, "private actions are not supported");

  const action = readDocument(log, body.action);
  const isPublicAction = action?.kind === "vera/action" && action.salt === null;
  requireTrue(isPublicAction, `the document ${body.action} is not a public action`);
  return { charter, proposer, rule: body.rule, title: body.title, expires, action };
}

/** Returns the `{ topic, body }` of the next ballot of `voterKey`. */
export function buildBallot(log, { councilId, proposalDigest, voterKey, vote }) {
  requireTrue(VOTES.includes(vote), `the vote must be yes, no or abstain, got ${vote}`);
  const { charter, expires } = readProposal(log, councilId, proposalDigest);
  requireTrue(Number.isInteger(expires) && Date.now() <= expires, "proposal_expired");
  const member = charter.members.find(({ key }) => key === voterKey);
  requireTrue(member, `the key ${voterKey} is not a member of the council`);

  // Two different votes with the same counter would void all of this member's ballots.
  const usedCounters = listEntries(log, "ballot", proposalDigest)
    .map((entry) => entry.envelope)
    .filter(({ from, body }) => from === voterKey && body?.proposal === proposalDigest)
    .map(({ body }) => body.counter);
  const counter = Math.max(-1, ...usedCounters) + 1;
  return {
    topic: formatTopic("ballot", proposalDigest),
    body: { proposal: proposalDigest, vote, counter, domain: member.domain, reason: null },
  };
}
