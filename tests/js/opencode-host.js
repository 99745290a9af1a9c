// Loads an OpenCode plugin, and calls one of its tool hooks for the shell call on stdin.
// Usage: opencode-host.js PLUGIN API_VERSION before|after. Prints the hook's error, or null.
import { json } from "node:stream/consumers";
import { pathToFileURL } from "node:url";

const [pluginPath, apiVersion, stage] = process.argv.slice(2);
const { default: plugin } = await import(pathToFileURL(pluginPath));
const { id, command, background, status = "completed" } = await json(process.stdin);
const directory = process.cwd();
const args = { command, background };
const result = { metadata: { exit: 0 } };

async function callVersion1() {
  const hook = (await plugin.server({ directory }))[`tool.execute.${stage}`];
  const call = { tool: "bash", sessionID: "session", callID: id };
  await (stage === "before" ? hook(call, { args }) : hook({ ...call, args }, result));
}

async function callVersion2() {
  const hooks = {};
  const tool = { hook: async (name, callback) => (hooks[name] = callback) };
  await plugin.setup({ location: { directory }, tool });
  const call = { tool: "shell", sessionID: "session", id, input: args };
  const outcome = stage === "after" ? { status, result } : {};
  await hooks[`execute.${stage}`]({ ...call, ...outcome });
}

try {
  await (apiVersion === "1" ? callVersion1() : callVersion2());
  console.log("null");
} catch (error) {
  console.log(JSON.stringify(error.message));
}
