// Usage: node mcp-client.js CALLS_JSON COMMAND [ARGUMENT...]
//
// Starts an MCP server with the TypeScript SDK, makes the calls, and prints the results as JSON.

import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";

const [callsJson, command, ...commandArguments] = process.argv.slice(2);
const client = new Client({ name: "vera-tests", version: "1" });
await client.connect(new StdioClientTransport({ command, args: commandArguments }));

// After listTools(), the client validates each result against the tool's output schema.
const { tools } = await client.listTools();
const results = [];
for (const call of JSON.parse(callsJson)) {
  results.push(await client.callTool(call));
}
await client.close();
console.log(JSON.stringify({ tools: tools.map((tool) => tool.name), results }));
