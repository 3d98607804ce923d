# yaml-language-server: $schema=mcp.schema.json
# A working config on the bundled server. Try `di-mcp tools`, then `di-mcp call demo_add a=2 b=3`.
# example.yaml shows every key.
clients:
  demo:
    command: di-mcp
    args: [demo-server]
    env: {GREETING: Hello}
    meta: {forward: [tenant_id]}
toolsets:
  safe: {read_only: true}
