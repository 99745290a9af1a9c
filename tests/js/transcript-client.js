// Usage: node transcript-client.js OPTIONS_JSON
//
// Performs `steps` with a TypeScript SDK, and prints all that the client observed as JSON.
// The options are `sdk` (1 or 2), `steps`, `capabilities`, `root`, and `argv` or `url` and `token`.

const options = JSON.parse(process.argv[2]);
const isVersion1 = options.sdk === 1;
const { Client, StdioClientTransport, StreamableHTTPClientTransport, ...schemas } = isVersion1
  ? {
      ...(await import("@modelcontextprotocol/sdk/client/index.js")),
      ...(await import("@modelcontextprotocol/sdk/client/stdio.js")),
      ...(await import("@modelcontextprotocol/sdk/client/streamableHttp.js")),
      ...(await import("@modelcontextprotocol/sdk/types.js")),
    }
  : {
      ...(await import("@modelcontextprotocol/client")),
      ...(await import("@modelcontextprotocol/client/stdio")),
    };

const client = new Client(
  { name: "vera-tests", version: "1" },
  { capabilities: options.capabilities, versionNegotiation: { mode: "auto" } },
);
let events = [];
const notifications = [];

function handleRequest(capability, method, schema, result) {
  if (!options.capabilities[capability]) return;
  client.setRequestHandler(isVersion1 ? schema : method, ({ params }) => {
    if (capability !== "roots") events.push({ method, params });
    return result;
  });
}

// A log's text can have the id of the server's session, so it is not returned.
async function waitForNotification({ method, text }) {
  const isMatch = (item) => item.method === method && JSON.stringify(item.params).includes(text);
  while (!notifications.some(isMatch)) await new Promise((resolve) => setTimeout(resolve, 10));
  const { data, ...params } = notifications.find(isMatch).params;
  return params;
}

handleRequest("roots", "roots/list", schemas.ListRootsRequestSchema, {
  roots: [{ uri: options.root, name: "root" }],
});
handleRequest("sampling", "sampling/createMessage", schemas.CreateMessageRequestSchema, {
  role: "assistant",
  model: "stub",
  content: { type: "text", text: "sampled" },
});
handleRequest("elicitation", "elicitation/create", schemas.ElicitRequestSchema, {
  action: "accept",
  content: { name: "Ana" },
});
client.fallbackNotificationHandler = async (notification) => {
  notifications.push(notification);
};

async function runTask(params) {
  const stream = client.experimental.tasks.callToolStream(params, undefined, { task: {} });
  const messages = await Array.fromAsync(stream);
  return [messages[0].type, messages.at(-1).result?.content ?? String(messages.at(-1).error)];
}

const requestOptions = { onprogress: (progress) => events.push(progress) };
const actions = {
  "tools/list": () => client.listTools(),
  "tools/call": (params) =>
    isVersion1
      ? client.callTool(params, undefined, requestOptions)
      : client.callTool(params, requestOptions),
  "prompts/list": () => client.listPrompts(),
  "prompts/get": (params) => client.getPrompt(params),
  "resources/list": () => client.listResources(),
  "resources/templates/list": () => client.listResourceTemplates(),
  "resources/read": (params) => client.readResource(params),
  "resources/subscribe": (params) => client.subscribeResource(params),
  "resources/unsubscribe": (params) => client.unsubscribeResource(params),
  "completion/complete": (params) => client.complete(params),
  "logging/setLevel": ({ level }) => client.setLoggingLevel(level),
  ping: () => client.ping(),
  task: runTask,
  effect: (params) => client.callTool(params).then(() => null),
  notification: waitForNotification,
};

const [command, ...commandArguments] = options.argv ?? [];
const requestInit = { headers: { Authorization: `Bearer ${options.token}` } };
await client.connect(
  options.url
    ? new StreamableHTTPClientTransport(new URL(options.url), { requestInit })
    : new StdioClientTransport({ command, args: commandArguments }),
);
const transcript = [
  {
    server: client.getServerVersion(),
    capabilities: client.getServerCapabilities(),
    instructions: client.getInstructions(),
  },
];
for (const [action, params] of options.steps) {
  events = [];
  const result = await actions[action](params).catch(({ code, message }) => ({ code, message }));
  transcript.push({ action, result, events });
}
await client.close();
process.stdout.write(JSON.stringify(transcript), () => process.exit());
