// Serves the everything server over streamable HTTP on a free loopback port, and prints its URL.
// The package's own HTTP mode listens on every interface.

import { randomUUID } from "node:crypto";
import { createServer as createHttpServer } from "node:http";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";
import { createServer } from "@modelcontextprotocol/server-everything/dist/server/index.js";

const transports = new Map();

async function openTransport() {
  const transport = new StreamableHTTPServerTransport({
    sessionIdGenerator: randomUUID,
    onsessioninitialized: (sessionId) => transports.set(sessionId, transport),
  });
  await createServer().server.connect(transport);
  return transport;
}

const httpServer = createHttpServer(async (request, response) => {
  const transport = transports.get(request.headers["mcp-session-id"]) ?? (await openTransport());
  await transport.handleRequest(request, response);
});
httpServer.listen(0, "127.0.0.1", () => {
  console.log(`http://127.0.0.1:${httpServer.address().port}/mcp`);
});
