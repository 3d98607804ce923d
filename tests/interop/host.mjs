// A host on the official TypeScript client: node host.mjs MODE (URL | COMMAND ARGUMENTS...). It prints what it saw.
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const [mode, target, ...args] = process.argv.slice(2);
const seen = { asked: [], progress: [] };
const changed = Promise.withResolvers();
const client = new Client(
  { name: "host", version: "1" },
  {
    capabilities: { elicitation: { form: {} } },
    versionNegotiation: { mode },
    listChanged: { tools: { onChanged: (error, tools) => (error ? changed.reject(error) : changed.resolve(tools)) } },
  },
);
client.setRequestHandler("elicitation/create", ({ params }) => {
  seen.asked.push(params.message.split("\n")[0]);
  return { action: "accept", content: params.requestedSchema.properties.approve ? { approve: true } : { name: "Ann" } };
});
await client.connect(
  target.startsWith("http://")
    ? new StreamableHTTPClientTransport(new URL(target))
    : new StdioClientTransport({ command: target, args }),
);
const call = (name, values = {}, options = {}) => client.callTool({ name, arguments: values }, options);

seen.version = client.getNegotiatedProtocolVersion();
seen.instructions = client.getInstructions();
seen.tools = (await client.listTools()).tools.map((tool) => tool.name);
const image = { type: "image", data: "AAAA", mimeType: "image/png" };
seen.image = (await call("s_raw", { result: { content: [image] } })).content;
seen.failed = (await call("s_fail")).isError;
const form = { message: "Who?", requestedSchema: { type: "object", properties: { name: { type: "string" } } } };
seen.answer = (await call("s_ask", { method: "elicitation/create", params: form })).structuredContent;
const onprogress = ({ progress }) => {
  seen.progress.push(progress);
  call("s_release");
};
await call("s_wait", {}, { onprogress });
await call("s_add_tool", { name: "new" });
seen.added = (await changed.promise).map((tool) => tool.name).filter((name) => !seen.tools.includes(name));
await client.close();
console.log(JSON.stringify(seen));
