clients:
  demo:
    command: di-mcp
    args: [demo-server]
    required: true
    meta: {forward: [tenant_id]}
toolsets:
  public: {clients: [demo], exclude: [learn]}
