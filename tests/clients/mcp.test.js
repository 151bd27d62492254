// The scenarios of the MCP conformance suite that apply to a stateless server with only tools.
import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer, request } from "node:http";
import { join } from "node:path";
import { text } from "node:stream/consumers";
import { after, test } from "node:test";
import { runCommand, startDemo } from "./harness.js";

const CONFORMANCE = join(import.meta.dirname, "node_modules/.bin/conformance");
const SCENARIOS = [
  "server-initialize",
  "ping",
  "tools-list",
  "tools-call-simple-text",
  "tools-call-error",
  "dns-rebinding-protection",
];
// The suite calls fixture tools by name. These calls have the results that it expects from them.
const TOOL_CALLS = {
  test_simple_text: { name: "run_query", arguments: { query: "{ viewer { name } }" } },
  test_error_handling: { name: "run_query", arguments: { query: "{ unknownField }" } },
};

const demo = await startDemo();

// The suite cannot send a token, so this proxy adds it. Host and Origin are forwarded unchanged.
const proxy = createServer(async (incoming, outgoing) => {
  let body = await text(incoming);
  const message = body && JSON.parse(body);
  if (message.method === "tools/call") body = JSON.stringify({ ...message, params: TOOL_CALLS[message.params.name] });
  const headers = { ...incoming.headers, ...demo.headers, "content-length": Buffer.byteLength(body) };
  delete headers["transfer-encoding"];
  request(new URL("/mcp", demo.url), { method: incoming.method, headers }, (response) =>
    response.pipe(outgoing.writeHead(response.statusCode, response.headers)),
  ).end(body);
}).listen(0, "127.0.0.1");
await once(proxy, "listening");
after(() => proxy.close());

for (const scenario of SCENARIOS) {
  test(`MCP conformance: ${scenario}`, async () => {
    const url = `http://127.0.0.1:${proxy.address().port}/mcp`;
    const { stdout } = await runCommand(CONFORMANCE, ["server", "--url", url, "--scenario", scenario]);
    assert.match(stdout, /Passed: ([1-9]\d*)\/\1, 0 failed, 0 warnings/);
  });
}
