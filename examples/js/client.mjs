// A vera client for Node.js 26 with no dependencies, implemented from spec/. Run it for its usage.
//
// It does not implement permits (so `read` lists every sender), fork detection, witnesses,
// encryption or amendments. The file STATE stores the secret key and the log. It is not locked, so
// run one command at a time.

import { buildBallot, readProposal } from "./council.mjs";
import { parseLosslessJson, requireTrue } from "./encoding.mjs";
import { RelayClient } from "./relay-client.mjs";

const USAGE = `Usage: node client.mjs STATE COMMAND
  id                                      show the key, creating one if there is none
  join LINK                               redeem an invite link
  sync                                    pull and verify the log, then send the outbox
  read                                    list the messages
  post TOPIC JSON                         publish a message
  show COUNCIL PROPOSAL                   show a public proposal and its action
  vote COUNCIL PROPOSAL yes|no|abstain    cast a ballot`;
const RESERVED_TOPIC_PREFIX = "vera/";

// Each handler takes the client and the command's arguments, and returns the value to print.
const COMMAND_HANDLERS = {
  id(client) {
    return { key: client.signer.publicKey };
  },

  async join(client, inviteLink) {
    await client.joinRelay(inviteLink);
    return client.state.checkpoint;
  },

  async sync(client) {
    await client.syncLog();
    return client.state.checkpoint;
  },

  async read(client) {
    await client.syncLog();
    const envelopes = client.state.log.map((entry) => entry.envelope);
    return envelopes.filter(({ topic }) => !topic?.startsWith(RESERVED_TOPIC_PREFIX));
  },

  async post(client, topic, json) {
    await client.syncLog();
    requireTrue(
      !topic.startsWith(RESERVED_TOPIC_PREFIX),
      `the topic ${topic} starts with ${RESERVED_TOPIC_PREFIX}, which the protocol reserves`,
    );
    return client.publishMessage(topic, parseLosslessJson(json));
  },

  async show(client, councilId, proposalDigest) {
    await client.syncLog();
    return readProposal(client.state.log, councilId, proposalDigest);
  },

  async vote(client, councilId, proposalDigest, vote) {
    await client.syncLog();
    const voterKey = client.signer.publicKey;
    const ballot = buildBallot(client.state.log, { councilId, proposalDigest, voterKey, vote });
    return client.publishMessage(ballot.topic, ballot.body);
  },
};

/** Escapes all but printable ASCII, so that text from peers or relays cannot control a terminal. */
function escapeUntrusted(text) {
  return text.replace(/[^ -~]/g, (character) => {
    const hex = character.charCodeAt(0).toString(16).padStart(4, "0");
    return `\\u${hex}`;
  });
}

function printDiagnostic(message) {
  console.error(`client.mjs: ${escapeUntrusted(message)}`);
}

async function main([statePath, command, ...commandArguments]) {
  const handler = Object.hasOwn(COMMAND_HANDLERS, command) ? COMMAND_HANDLERS[command] : null;
  // A function's `length` is its number of parameters, the first of which is the client.
  if (handler === null || commandArguments.length !== handler.length - 1) {
    console.error(USAGE);
    return 2;
  }
  try {
    const client = new RelayClient(statePath, printDiagnostic);
    const result = await handler(client, ...commandArguments);
    console.log(escapeUntrusted(JSON.stringify(result)));
    return 0;
  } catch (error) {
    printDiagnostic(error.cause?.message ?? error.message);
    return 1;
  }
}

process.exitCode = await main(process.argv.slice(2));
