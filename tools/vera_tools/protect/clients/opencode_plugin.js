// Runs vera's hook before and after each of OpenCode's tool calls. `HOOKS` is declared above.
import { spawn } from "node:child_process";

const BEFORE = "tool.execute.before";
const AFTER = "tool.execute.after";

// Resolves if the hook exits with 0. Anything else rejects, which blocks the call.
function runHook(eventName, event) {
  const { command, timeoutSeconds } = HOOKS[eventName];
  return new Promise((resolve, reject) => {
    const input = JSON.stringify({ hook_event_name: eventName, ...event });
    const child = spawn("/bin/sh", ["-c", command], { stdio: ["pipe", "ignore", "pipe"] });
    const timer = setTimeout(() => {
      child.kill("SIGKILL");
      child.stderr.destroy();
      reject(new Error(`vera's hook did not exit within ${timeoutSeconds} s`));
    }, timeoutSeconds * 1000);
    let reason = "";
    child.stderr.setEncoding("utf8").on("data", (text) => (reason += text));
    child.on("error", (error) => {
      clearTimeout(timer);
      reject(new Error(`vera's hook did not start: ${error.message}`));
    });
    child.on("close", (exitCode, signal) => {
      clearTimeout(timer);
      if (exitCode === 0) resolve();
      else reject(new Error(reason.trim() || `vera's hook ended with ${signal ?? exitCode}`));
    });
    // A hook that exits before it has read its input is reported by "close".
    child.stdin.on("error", () => {}).end(input);
  });
}

// The tool has already run, so a failure to record its outcome must not hide its result.
function reportOutcome(event) {
  return runHook(AFTER, event).catch(() => {});
}

export default {
  id: "vera",

  // The entry point of OpenCode 2.
  async setup(context) {
    const cwd = context.location.directory;
    const describeCall = ({ tool, sessionID, id, input }) => ({
      cwd,
      tool,
      sessionID,
      callID: id,
      args: input,
    });
    await context.tool.hook("execute.before", (call) => runHook(BEFORE, describeCall(call)));
    await context.tool.hook("execute.after", (call) => {
      const metadata = call.status === "error" ? { error: true } : call.result?.metadata;
      return reportOutcome({ ...describeCall(call), metadata });
    });
  },

  // The entry point of OpenCode 1.
  async server({ directory: cwd }) {
    return {
      [BEFORE]: (call, { args }) => runHook(BEFORE, { ...call, cwd, args }),
      [AFTER]: (call, result) => reportOutcome({ ...call, cwd, metadata: result?.metadata }),
    };
  },
};
